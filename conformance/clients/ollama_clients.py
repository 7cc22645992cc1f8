"""The `ollama` command and the `ollama` package, at their defaults, against a server that starts with no model."""

import argparse
import json
import math
import subprocess
import tempfile
from pathlib import Path

import ollama

from clients.folder_hub import serving_library, start_hub
from clients.verdict import require

# It reasons, calls `weather`, and says `Done.` after the result.
CALLER = "org/caller"
EMBEDDER = "org/embedder"


def weather(zip: str) -> str:
    """Tells the weather.

    Args:
        zip: The place.
    """
    return f"rain in {zip}"


def check_command(program: Path, url: str, home: Path) -> None:
    def attempt(*words: str) -> subprocess.CompletedProcess[str]:
        environment = {"HOME": str(home), "OLLAMA_HOST": url}
        return subprocess.run(
            [program, *words],
            env=environment,
            input="",
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )

    def run(*words: str) -> str:
        done = attempt(*words)
        if done.returncode:
            require(False, f"`ollama {' '.join(words)}` succeeds", done.stderr[-300:])
        return done.stdout

    def names(listing: str) -> list[str]:
        return [line.split()[0] for line in run(listing).splitlines()[1:]]

    require(names("list") == [], "the library starts empty")
    run("pull", f"hf.co/{CALLER}")
    require(names("list") == [CALLER], "`pull` adds to `list`")
    said = run("run", CALLER, "Hello")
    require("Thinking..." in said and "I will look." in said, "`run` shows the reasoning")
    require(names("ps") == [CALLER] and "100% CPU" in run("ps"), "`ps` has the model")
    run("stop", CALLER)
    require(names("ps") == [], "`stop` unloads it")
    shown = run("show", CALLER).split()
    require({"llama", "completion", "tools", "thinking"} <= set(shown), "`show` has its capabilities")
    require(len(json.loads(run("run", EMBEDDER, "Hello"))) == 384, "`run` pulls an embedder, and embeds")
    run("rm", CALLER)
    require(names("list") == [EMBEDDER], "`rm` removes one model")
    require("couldn't find model" in attempt("stop", CALLER).stderr, "`stop` then cannot find it")
    require(attempt("pull", "org/absent").returncode == 1, "`pull` fails for a name that the Hub lacks")


def check_package(client: ollama.Client) -> None:
    progress = [step.status for step in client.pull(CALLER, stream=True)]
    require(progress[-1] == "success", "the package pulls", progress[-1])
    require({model.model for model in client.list().models} == {CALLER, EMBEDDER}, "it lists both models")
    require("thinking" in (client.show(CALLER).capabilities or []), "it shows capabilities")

    question = ollama.Message(role="user", content="Is it wet?")
    reply = client.chat(CALLER, [question], tools=[weather], think=True)
    calls = [(call.function.name, call.function.arguments) for call in reply.message.tool_calls or []]
    require(
        calls == [("weather", {"zip": "01234"})] and reply.message.thinking, "it reasons and calls", calls
    )
    result = ollama.Message(role="tool", tool_name="weather", content=weather("01234"))
    parts = list(client.chat(CALLER, [question, reply.message, result], tools=[weather], stream=True))
    said = "".join(part.message.content or "" for part in parts)
    require(said == "Done." and parts[-1].done_reason == "stop", "it streams the answer to the result", said)
    # The script has no answer of this kind, so the schema leaves it only one.
    schema = {
        "type": "object",
        "properties": {"wet": {"const": True}},
        "required": ["wet"],
        "additionalProperties": False,
    }
    options = ollama.Options(temperature=0, num_predict=200, num_ctx=2048)
    formed = client.generate(CALLER, "Hello", format=schema, think=False, options=options, keep_alive="1h")
    require(json.loads(formed.response or "") == {"wet": True}, "it generates to a schema")

    vectors = client.embed(EMBEDDER, ["A cat sleeps.", "A kitten naps.", "Tax law. " * 900]).embeddings
    near, far = (sum(a * b for a, b in zip(vectors[0], other, strict=True)) for other in vectors[1:])
    require(near > far + 0.3, "it embeds, and cuts a long text", (round(near, 2), round(far, 2)))
    single = client.embeddings(EMBEDDER, "A cat sleeps.").embedding
    require(math.dist(single, vectors[0]) < 1e-4, "the older route gives the same vector")
    require({model.model for model in client.ps().models} == {CALLER, EMBEDDER}, "both are loaded")
    require(client.delete(CALLER).status == "success", "it deletes")
    try:
        client.chat(CALLER, [question])
        status = 200
    except ollama.ResponseError as error:
        status = error.status_code
    require(status == 404, "a model that is gone gives", status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("hf2q", "ollama", "caller", "embedder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    hub = start_hub({CALLER: args.caller, EMBEDDER: args.embedder})
    with tempfile.TemporaryDirectory() as home, serving_library(args.hf2q, Path(home), hub) as (url, _):
        check_command(args.ollama, url, Path(home))
        check_package(ollama.Client(url, trust_env=False))


if __name__ == "__main__":
    main()
