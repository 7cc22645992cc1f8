"""What an idle server takes, and what the model pool adds to a request for a loaded model.

The pool's cost is the difference between two refusals: one before the model is looked up, and one after it is leased.
The second also passes through a worker thread, so the difference is an upper bound.
"""

import argparse
import http.client
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

MODEL = "SmolLM2-135M-Instruct"
IDLE_SECONDS = 10
REFUSALS = 500
ANSWER_TOKENS = 32


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")")[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def report_idle(when: str, pid: int) -> None:
    before = cpu_seconds(pid)
    time.sleep(IDLE_SECONDS)
    resident = re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    used = cpu_seconds(pid) - before
    print(f"idle {when}: {int(resident) * 1024 / 1e6:.1f} MB, {used:.2f} s of CPU in {IDLE_SECONDS} s")


def timed(connection: http.client.HTTPConnection, status: int, **fields: object) -> float:
    body = json.dumps({"model": "model", "temperature": 0} | fields)
    start = time.perf_counter()
    connection.request("POST", "/v1/completions", body.encode())
    response = connection.getresponse()
    text = response.read()
    seconds = time.perf_counter() - start
    if response.status != status:
        raise RuntimeError(f"{response.status}: {text!r}")
    return seconds


def report_cost(connection: http.client.HTTPConnection) -> None:
    answers = [
        timed(connection, 200, prompt="The tide", max_tokens=ANSWER_TOKENS, ignore_eos=True) for _ in range(4)
    ]
    unknown_token = [1 << 30]
    early, late = [], []
    for _ in range(REFUSALS):
        early.append(timed(connection, 400, prompt=unknown_token, temperature="hot"))
        late.append(timed(connection, 400, prompt=unknown_token))
    cost, answer = statistics.median(late) - statistics.median(early), statistics.median(answers[1:])
    print(
        f"pool: {cost * 1e3:.3f} ms, {cost / answer:.3%} of {ANSWER_TOKENS} tokens in {answer * 1e3:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hf2q")
    parser.add_argument("peers", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        convert = [args.hf2q, "convert", args.peers / "models" / MODEL, "--quant", "q8_0"]
        subprocess.run([*convert, "-o", f"{folder}/model.gguf"], check=True, capture_output=True)
        serve = [args.hf2q, "serve", "--no-config", "--port=0", "--idle-unload=3", "--models-dir", folder]
        empty_caches = os.environ | {"XDG_CACHE_HOME": f"{folder}/.cache", "HF_HUB_CACHE": f"{folder}/.hub"}
        with subprocess.Popen(
            serve, env=empty_caches, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as server:
            try:
                assert server.stdout
                address = server.stdout.readline().strip().rsplit("/")[-1]
                report_idle("at the start", server.pid)
                report_cost(http.client.HTTPConnection(address))
                time.sleep(5)
                report_idle("after the model has unloaded", server.pid)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
