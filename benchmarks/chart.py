"""Draw the README's chart from the results that the other benchmarks have written."""

import json
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
WORK = {
    "code": "MiniLM, code search",
    "trecqa": "MiniLM, TrecQA",
    "scifact": "MiniLM, SciFact",
    "yes-no": "SmolLM2 yes/no, TrecQA",
    "pictures": "SmolVLM, emoji",
    "sft": "SmolLM2 SFT, GSM8K",
}


def main() -> None:
    labels, ratios = [], []
    for work, title in WORK.items():
        result = json.loads((HERE / f"results/throughput-{work}.json").read_bytes())
        peer = min(result["rows"][1:], key=lambda row: row["zeroloop ×"])
        labels.append(f"{title}\nagainst {peer['contender'].partition(',')[0]}")
        ratios.append(peer["zeroloop ×"])
    figure = Figure((8, 3.8), layout="constrained")
    axis = figure.add_subplot()
    axis.bar_label(axis.barh(labels, ratios), fmt="%.1f×", padding=3)
    axis.axvline(1, color="black", linewidth=1)
    axis.invert_yaxis()
    axis.margins(x=0.1)
    axis.set_title(f"Training speed against the fastest other contender\n{result['hardware']}, {result['cores']} cores")
    figure.savefig(HERE.parent / "docs/throughput.png", dpi=110)


if __name__ == "__main__":
    main()
