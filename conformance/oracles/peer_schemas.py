"""Prints pydantic's schemas by name. Given a file of arguments that were written under them, validates each."""

import datetime
import enum
import fractions
import ipaddress
import json
import sys
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field, RootModel


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "grün"


class Ferry(BaseModel, extra="forbid"):
    kind: Literal["ferry"] = "ferry"
    cars: bool


class Train(BaseModel, extra="forbid"):
    kind: Literal["train"] = "train"
    stops: int = Field(ge=1, le=9)


class Tree(BaseModel, extra="forbid"):
    """It names itself, so its schema is a reference at the root."""

    leaf: bool
    left: "Tree | None" = None


Trip = Annotated[Ferry | Train, Field(discriminator="kind")]
Small = Annotated[int, Field(gt=-50, lt=50)]
PARAMETERS: dict[str, Any] = {
    "text": Annotated[str, Field(min_length=2, max_length=9)],
    "pattern": Annotated[str, Field(pattern=r"^\d{2}-[a-z]+$|^none$")],
    "optional": str | None,
    "text or count": str | Small,
    "text or list": str | list[bool],
    "multiple": Annotated[int, Field(multiple_of=5, ge=0, le=500)],
    "share": Annotated[float, Field(gt=0, le=1)],
    "literal": Literal["a", 1, True] | None,
    "enum": Colour,
    "set": set[Colour],
    "tuple": tuple[Small, Colour, bool],
    "dictionary": Annotated[dict[str, Small], Field(min_length=1, max_length=2)],
    "enum keys": dict[Colour, bool],
    "pattern keys": dict[Annotated[str, Field(pattern="^k[0-9]$")], bool],
    "uuid keys": dict[uuid.UUID, bool],
    "tagged": Trip,
    "list of tagged": Annotated[list[Trip], Field(min_length=1, max_length=3)],
    "untagged": Ferry | Train | None,
    "date": datetime.date,
    "date or count": datetime.date | Small,
    "time": datetime.time,
    "datetime": pydantic.AwareDatetime,
    "uuid": pydantic.UUID4,
    "address": pydantic.IPvAnyAddress,
    "ipv6": ipaddress.IPv6Address,
    "fraction": fractions.Fraction,
    "path": Path,
    "secret": pydantic.SecretStr,
    "bytes": bytes,
}
MODELS: dict[str, type[BaseModel]] = {
    **{name: pydantic.create_model("Arguments", v=(kind, ...)) for name, kind in PARAMETERS.items()},
    "recursive root": Tree,
    "union at the root": RootModel[Trip],
    "dictionary at the root": RootModel[dict[str, Small]],
}


def main() -> None:
    if len(sys.argv) == 1:
        print(json.dumps({name: model.model_json_schema() for name, model in MODELS.items()}))
        return
    # A model may write an integer as -0, which the samples' own writer takes for a float.
    samples = json.loads(Path(sys.argv[1]).read_text(), parse_float=lambda text: float(text) or 0)
    for sample in samples:
        try:
            MODELS[sample["name"]].model_validate_json(json.dumps(sample["arguments"]), strict=True)
        except pydantic.ValidationError as error:
            sys.exit(f"wrong: {sample}: {error}")
    print(f"  pydantic takes all {len(samples)} calls under its {len(MODELS)} schemas")


if __name__ == "__main__":
    main()
