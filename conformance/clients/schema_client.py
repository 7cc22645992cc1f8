"""Asks for JSON under 200 seeded schemas, and validates every answer that finished with `jsonschema`."""

import argparse
import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema

from clients.http_client import post

SCHEMAS = 200
LEAST_FINISHED = 180
KEYS = ["name", "age", "città", "two words", 'quo"te', "id", "tags", "type", "$x"]
LEAVES: list[dict[str, Any]] = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -20, "exclusiveMaximum": 130},
    {"type": "integer", "multipleOf": 7, "minimum": 100, "maximum": 999},
    {"type": "number", "exclusiveMinimum": 0.5, "maximum": 2.25},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": "string", "pattern": r"^[A-Z]{2}-[0-9]{3}$"},
    *({"type": "string", "format": name} for name in ("date", "ipv4", "uuid")),
    {"type": ["string", "null"], "maxLength": 6},
    {"enum": ["red", "grün", 3, None, [1]]},
    {"const": {"a": "b\n"}},
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    {"oneOf": [{"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": 9}]},
    {"$ref": "#/$defs/list"},
]
LIST = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/list"}]}},
    "additionalProperties": False,
}


def schema_of(rng: random.Random, depth: int) -> dict[str, Any]:
    kind = rng.choice(["object", "object", "array", "tuple", "map", "either"] + ["leaf"] * 6 * depth)
    if kind == "leaf" or depth == 3:
        return rng.choice(LEAVES)
    inner = [schema_of(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    keys = rng.sample(KEYS, len(inner))
    closed = {"type": "object", "additionalProperties": False}
    forms: dict[str, dict[str, Any]] = {
        "object": closed
        | {"properties": dict(zip(keys, inner, strict=True)), "required": keys[: rng.randint(1, 3)]},
        "array": {"type": "array", "items": inner[0], "minItems": rng.randint(0, 2), "maxItems": 2},
        "tuple": {"type": "array", "prefixItems": inner, "items": False, "minItems": len(inner)},
        "map": closed | {"patternProperties": {"^k[0-9]$": inner[0]}, "maxProperties": 1},
        "either": {"anyOf": inner},
    }
    return forms[kind]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    url = parser.parse_args().url
    rng, schemas = random.Random(1), dict[str, Any]()
    while len(schemas) < SCHEMAS:
        schema = schema_of(rng, 0) | {"$defs": {"list": LIST}}
        schemas[json.dumps(schema)] = schema

    def finishes(seed: int, schema: dict[str, Any]) -> bool:
        body = {
            "messages": [{"role": "user", "content": "Describe a person in JSON."}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
            "max_tokens": 250,
            "seed": seed,
        }
        choice = post(url, "/v1/chat/completions", body)["choices"][0]
        if choice["finish_reason"] == "stop":
            jsonschema.validate(
                json.loads(choice["message"]["content"]), schema, format_checker=jsonschema.FormatChecker()
            )
        return bool(choice["finish_reason"] == "stop")

    with ThreadPoolExecutor(16) as pool:
        finished = sum(pool.map(finishes, range(SCHEMAS), schemas.values()))
    print(f"  {finished} of {SCHEMAS} answers finished within 250 tokens, and all of those validate")
    if finished < LEAST_FINISHED:
        sys.exit("wrong: too few finished")


if __name__ == "__main__":
    main()
