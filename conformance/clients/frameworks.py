"""LangChain's, LlamaIndex's and LiteLLM's Ollama and OpenAI classes, against a server that starts with no model.

Each is given a model's name and the server's address, and is otherwise left at its defaults.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import litellm
import ollama
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import RecursiveCharacterTextSplitter
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.tools import FunctionTool
from llama_index.embeddings.ollama import OllamaEmbedding
from llama_index.embeddings.openai import OpenAIEmbedding
from llama_index.llms.ollama import Ollama
from llama_index.llms.openai_like import OpenAILike
from openai import BadRequestError

from clients.folder_hub import serving_library, start_hub
from clients.ollama_clients import CALLER, EMBEDDER, weather
from clients.verdict import require

# It only says `Hello.`
TALKER = "org/talker"
KEY = "none"
QUESTION = "Is it wet?"
CALL = ("weather", {"zip": "01234"})
DOCUMENT = "The harbour freezes in January, and the ferries stop until the thaw. " * 150


def check_vectors(
    name: str, embed: Callable[[list[str]], Sequence[Sequence[float]]], chunks: list[str]
) -> None:
    *vectors, alike, unlike = embed([*chunks, "Ice stops the boats in winter.", "Tax law is complex."])
    near, far = (sum(a * b for a, b in zip(vectors[0], other, strict=True)) for other in (alike, unlike))
    require(len(vectors) == len(chunks) > 1 and near > far + 0.3, f"{name} embeds its default chunks")


def check_langchain(url: str) -> None:
    makers: dict[str, Callable[[str], Any]] = {
        "ChatOllama": lambda model: ChatOllama(model=model, base_url=url),
        "ChatOpenAI": lambda model: ChatOpenAI(model=model, base_url=f"{url}/v1", api_key=KEY),
    }
    for name, make in makers.items():
        streamed = "".join(part.content for part in make(TALKER).stream("Hi"))
        require(make(TALKER).invoke("Hi").content == streamed == "Hello.", f"{name} chats and streams")
        caller = make(CALLER).bind_tools([tool(weather)])
        reply = caller.invoke(QUESTION)
        [call] = reply.tool_calls
        answer = caller.invoke([HumanMessage(QUESTION), reply, tool(weather).invoke(call)])
        require((call["name"], call["args"]) == CALL and answer.content == "Done.", f"{name} uses a tool")
    require(OllamaLLM(model=TALKER, base_url=url).invoke("Hi") == "Hello.", "OllamaLLM completes")

    chunks = RecursiveCharacterTextSplitter().split_text(DOCUMENT)
    check_vectors("OllamaEmbeddings", OllamaEmbeddings(model=EMBEDDER, base_url=url).embed_documents, chunks)
    settings = {"model": EMBEDDER, "base_url": f"{url}/v1", "api_key": KEY}
    try:
        OpenAIEmbeddings(**settings).embed_documents(chunks)
        refusal = ""
    except BadRequestError as error:
        refusal = str(error)
    require(
        "check_embedding_ctx_length=False" in refusal, "OpenAIEmbeddings is told not to send ids", refusal
    )
    as_text = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False)
    check_vectors("OpenAIEmbeddings", as_text.embed_documents, chunks)


def check_llamaindex(url: str) -> None:
    # Its class `OpenAI` takes only the names of OpenAI's models.
    abilities = {"is_chat_model": True, "is_function_calling_model": True}
    makers: dict[str, Callable[[str], Any]] = {
        "Ollama": lambda model: Ollama(model=model, base_url=url),
        "OpenAILike": lambda model: OpenAILike(model=model, api_base=f"{url}/v1", api_key=KEY, **abilities),
    }
    for name, make in makers.items():
        streamed = "".join(part.delta or "" for part in make(TALKER).stream_complete("Hi"))
        require(make(TALKER).complete("Hi").text == streamed == "Hello.", f"{name} chats and streams")
        used = make(CALLER).predict_and_call([FunctionTool.from_defaults(weather)], QUESTION)
        require(used.response == weather("01234"), f"{name} uses a tool")

    chunks = SentenceSplitter().split_text(DOCUMENT)
    embedders = [
        OllamaEmbedding(model_name=EMBEDDER, base_url=url),
        OpenAIEmbedding(model_name=EMBEDDER, api_base=f"{url}/v1", api_key=KEY),
    ]
    for embedder in embedders:
        check_vectors(embedder.class_name(), embedder.get_text_embedding_batch, chunks)


def check_litellm(provider: str, base: str) -> None:
    def ask(model: str, messages: list[Any], **fields: object) -> Any:  # noqa: ANN401
        return litellm.completion(f"{provider}/{model}", messages, api_base=base, api_key=KEY, **fields)

    def embed(texts: list[str]) -> list[list[float]]:
        model = f"{provider.removesuffix('_chat')}/{EMBEDDER}"
        return [
            item["embedding"] for item in litellm.embedding(model, texts, api_base=base, api_key=KEY).data
        ]

    question = {"role": "user", "content": QUESTION}
    streamed = "".join(part.choices[0].delta.content or "" for part in ask(TALKER, [question], stream=True))
    said = ask(TALKER, [question]).choices[0].message.content
    require(said == streamed == "Hello.", f"LiteLLM's {provider} chats and streams")
    check_vectors(f"LiteLLM's {provider}", embed, SentenceSplitter().split_text(DOCUMENT))
    # This one spells tools into a prompt for /api/generate, which a scripted model does not read.
    if provider == "ollama":
        return
    parameters = {"type": "object", "properties": {"zip": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    reply = ask(CALLER, [question], tools=tools).choices[0].message
    [call] = reply.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather("01234")}
    answer = ask(CALLER, [question, reply, result], tools=tools).choices[0].message.content
    require("01234" in call.function.arguments and answer == "Done.", f"LiteLLM's {provider} uses a tool")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("hf2q", "talker", "caller", "embedder"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    repositories = {TALKER: args.talker, CALLER: args.caller, EMBEDDER: args.embedder}
    hub = start_hub(repositories)
    with (
        tempfile.TemporaryDirectory() as home,
        serving_library(args.hf2q, Path(home), hub, "--truncate") as (url, _),
    ):
        # LiteLLM asks about a model here, whatever address a call has.
        os.environ["OLLAMA_API_BASE"] = url
        # LangChain would download the vocabulary that LiteLLM's package holds.
        os.environ["TIKTOKEN_CACHE_DIR"] = str(
            Path(litellm.__file__).parent / "litellm_core_utils/tokenizers"
        )
        for model in repositories:
            ollama.Client(url).pull(model)
        check_langchain(url)
        check_llamaindex(url)
        for provider, base in [("ollama_chat", url), ("ollama", url), ("openai", f"{url}/v1")]:
            check_litellm(provider, base)


if __name__ == "__main__":
    main()
