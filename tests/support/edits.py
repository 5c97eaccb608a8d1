"""The manual's edits, applied to copies of the recipes."""

import re

import rig


def section(page, heading):
    """The text under a heading of a page in docs/, up to the next heading."""
    rest = (rig.ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return re.split(r"\n#{2,} ", rest)[0]


def hunks(page, heading):
    """The `diff` blocks under a heading. A line of @@ parts two places."""
    blocks = re.findall(r"```diff\n(.*?)```", section(page, heading), re.DOTALL)
    assert blocks, heading
    return [hunk.splitlines() for block in blocks for hunk in re.split(r"@@.*\n", block) if hunk]


def edited(folder, recipe, page, *headings):
    """The path of a copy of `recipe` with those edits."""
    text = (rig.ROOT / f"recipes/{recipe}.py").read_text()
    for lines in (lines for heading in headings for lines in hunks(page, heading)):
        before = "".join(line[1:] + "\n" for line in lines if not line.startswith("+"))
        after = "".join(line[1:] + "\n" for line in lines if not line.startswith("-"))
        assert text.count(before) == 1, f"{recipe}.py must have this once:\n{before}"
        text = text.replace(before, after)
    path = folder / (re.sub(r"\W+", "_", headings[0]).lower() + ".py")
    path.write_text(text)
    return path
