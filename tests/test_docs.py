import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def section(page, title):
    return (ROOT / page).read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def first_table(text):
    """The cells of the rows under its head."""
    lines = re.search(r"(?m)(^\|.*\n)+", text)[0].splitlines()
    return [[cell.strip(" *×") for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_the_readmes_ratios_are_the_quotients_of_the_measured_speeds():
    rows = first_table(section("docs/performance.md", "Against llama.cpp"))
    measured = []
    for ours, theirs, ratios in zip(rows[::3], rows[1::3], rows[2::3], strict=True):
        assert (ours[1], theirs[1], ratios[1]) == ("jaxinfer", "llama.cpp", "Ratio")
        for our_speed, their_speed, ratio in zip(ours[2:], theirs[2:], ratios[2:], strict=True):
            if ratio == "Not run":
                continue
            decimals = len(ratio.partition(".")[2])
            assert ratio == f"{float(our_speed) / float(their_speed):.{decimals}f}"
        measured.append([ours[0], *ratios[2:]])
    speed = section("README.md", "Speed")
    assert first_table(speed) == measured
    assert "measures the prefix cache" in speed


def test_the_readme_gives_the_host_benchmarks_figure():
    (_, *results), *_ = first_table(section("docs/performance.md", "The host beside a fast device"))
    assert re.findall(r"\d+%", section("README.md", "Speed")) == results


FROM_AN_INDEX = re.compile(r"""(pipx?3? install|uv add|uv tool install)( +[^\s`#&;]+)*? +\\?['"]?jaxinfer(?![\w/])""")


@pytest.mark.parametrize(
    ("command", "from_an_index"),
    [
        ("pip install jaxinfer", True),
        ("%pip install -q matplotlib 'jaxinfer[cuda]'", True),
        ("pip install ./jaxinfer", False),
        ("pip install . && jaxinfer serve", False),
    ],
)
def test_an_install_from_an_index_is_told_from_one_from_a_clone(command, from_an_index):
    assert bool(FROM_AN_INDEX.search(command)) == from_an_index


def test_nothing_says_to_install_jaxinfer_from_an_index():
    """No index has it, and a stranger could take the name."""
    code = [f"{folder}/**/*.py" for folder in ("jaxinfer", "convert", "serving", "benchmarks")]
    patterns = ["README.md", "Makefile", "docs/*.md", "notebooks/*.ipynb", *code]
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    assert [file for file in files if FROM_AN_INDEX.search(file.read_text())] == []
