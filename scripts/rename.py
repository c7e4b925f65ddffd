"""Rename the package and its command in every tracked file of a fork: python3 scripts/rename.py NAME"""

import keyword
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ATTRIBUTION_FILES = ("LICENSE", "CITATION.cff")  # These keep the template's name.


def run_git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def read_tracked_files() -> dict[str, bytes]:
    """Return the content of each tracked file, by its path relative to ROOT."""
    contents = {}
    for path in run_git("ls-files", "-z").removesuffix("\0").split("\0"):
        if (ROOT / path).is_file():
            contents[path] = (ROOT / path).read_bytes()
    return contents


def check_name(name: str, contents: dict[str, bytes]) -> None:
    """Exit unless `name` is a valid package name that is in neither the standard library nor the source."""
    if not re.fullmatch("[a-z][a-z0-9]{2,}(_[a-z0-9]+)*", name) or keyword.iskeyword(name):
        sys.exit(
            f"{name!r} is not a valid package name. Use lowercase letters, digits and underscores, start with a letter, "
            "put at least three characters before the first underscore, and avoid Python's keywords."
        )
    if name in sys.stdlib_module_names:
        sys.exit(f"{name} is a module of Python's standard library. Choose another name.")
    for path, content in contents.items():
        if path.startswith("src/") and name.encode() in content.lower():
            sys.exit(f"{name} already occurs in {path}, so the package name would be ambiguous. Choose another name.")


def replace_name(old_name: str, new_name: str, contents: dict[str, bytes]) -> None:
    """Rewrite each text file in `contents`, replacing `old_name` in lowercase, uppercase and capitalised form."""
    for path, content in contents.items():
        is_binary = b"\0" in content
        if is_binary or path in ATTRIBUTION_FILES:
            continue
        new_content = content
        for convert_case in (str.lower, str.upper, str.capitalize):
            new_content = new_content.replace(convert_case(old_name).encode(), convert_case(new_name).encode())
        if new_content != content:
            (ROOT / path).write_bytes(new_content)


def add_target_migration(old_name: str, new_name: str) -> None:
    """Map `old_name` to `new_name` in stored `_target_` values, so that runs from before the renaming still load."""
    path = ROOT / "configs" / "migrations.yaml"
    path.write_text(re.sub(r"(?m)^targets:.*\n", rf"\g<0>  {old_name}: {new_name}\n", path.read_text()))


def rename_package(new_name: str) -> None:
    old_name = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["name"]
    contents = read_tracked_files()
    check_name(new_name, contents)
    if run_git("status", "--porcelain", "--untracked-files=no"):
        sys.exit("The working tree has uncommitted changes. Commit them, so that git can show and revert the renaming.")

    replace_name(old_name, new_name, contents)
    add_target_migration(old_name, new_name)
    run_git("mv", f"src/{old_name}", f"src/{new_name}")
    print(
        f"The package and its command are now {new_name}, and its data directory is ${new_name.upper()}_DATA. "
        "Next: make format"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rename_package(sys.argv[1])
