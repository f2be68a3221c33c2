"""The docs must point only at pages, headings and files that exist."""

import re
from pathlib import Path

import pytest

from duplex import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOLDERS = "benchmarks", "configs", "docs", "duplex", "examples", "stages", "tests", "web"
REPOSITORY_PATH = rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w/.-]*[\w/]"

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Yield the file and the anchor of each relative link."""
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


@every_page
def test_every_path_and_benchmark_that_a_page_names_exists(page):
    text = re.sub(r"\]\([^)]*\)", "]", page.read_text())
    paths = re.findall(REPOSITORY_PATH, text)
    for module in re.findall(r"-m (benchmarks(?:\.\w+)+)", text):
        path = module.replace(".", "/")
        paths.append(f"{path}/__main__.py" if (ROOT / path).is_dir() else f"{path}.py")
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/*/**/*.md")) - {target for target, _ in links(index)} == set()


def test_every_page_that_the_code_names_exists():
    patterns = ["configs/*.toml", *(f"{folder}/**/*.py" for folder in FOLDERS)]
    text = "".join(file.read_text() for pattern in patterns for file in ROOT.glob(pattern))
    named = set(re.findall(r"docs/[\w/-]+\.md", text))
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("name", ["getting-started", "models"])
def test_the_configs_in_the_guide_load(name, tmp_path):
    page = (ROOT / "docs/guide" / name).with_suffix(".md").read_text()
    examples = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "agent.toml").write_text(example)
        assert set(load_config(tmp_path / "agent.toml").stages) == {"vad", "asr", "llm", "tts"}
