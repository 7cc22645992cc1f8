"""Has each program parse the arguments that the Dockerfile and the manifests give it, since no cluster runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import yaml


def main() -> None:
    binary, folder, router = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    defaults = re.findall(r"^CMD (.*)", (folder / "Dockerfile").read_text(encoding="utf-8"), re.MULTILINE)
    commands = [[router if "--policy" in words else binary, *json.loads(words)] for words in defaults]
    for document in yaml.safe_load_all((folder / "kubernetes.yaml").read_text(encoding="utf-8")):
        pod = document.get("spec", {}).get("template", {}).get("spec", {})
        for container in pod.get("containers", []):
            commands.append([router if "router" in container["image"] else binary, *container["args"]])
    assert len(commands) == 4, commands
    for program, *words in commands:
        if program == router:
            parse = (
                "import sys; from vllm_router.launch_router import parse_router_args as p; p(sys.argv[1:])"
            )
            subprocess.run([sys.executable, "-c", parse, *words], check=True)
        else:
            # Words are checked from the left, so help is reached only if all the others are known.
            subprocess.run([program, *words, "--help"], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
