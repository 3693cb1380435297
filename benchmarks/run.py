"""Run the speed benchmarks and rebuild the tables in docs/performance.md. Use an idle Linux machine.

pip install torchcodec torchao datasets
python benchmarks/run.py [video inputs scoring session cache half_hour long gains answers rollouts commands]
"""

import json
import re
import subprocess
import sys
from pathlib import Path

SECTION_HEADINGS = {
    "video": "Reading video",
    "inputs": "Building inputs",
    "scoring": "Finding the moment",
    "cache": "The cache",
    "half_hour": "Half an hour",
    "long": "Long videos",
    "gains": "Gains and training",
    "session": "Sessions",
    "answers": "Scoring and answering",
    "rollouts": "REVISOR's rollouts",
    "commands": "Commands, start-up included",
}
ROOT = Path(__file__).parents[1]
PAGE_PATH = ROOT / "docs/performance.md"


def format_table(rows):
    lines = ["| Job | Time (s) | Baseline | Baseline (s) | Speed-up | Notes |", "|---|---|---|---|---|---|"]
    for row in rows:
        seconds, baseline_seconds = row["seconds"], row["baseline_seconds"]
        comparison = f"{baseline_seconds:.3g} | {baseline_seconds / seconds:.2f}x" if baseline_seconds else " | "
        lines.append(f"| {row['job']} | {seconds:.3g} | {row['baseline']} | {comparison} | {row['note']} |")
    return "\n".join(lines)


for section in sys.argv[1:] or SECTION_HEADINGS:
    # One process per section, so that no section inherits the memory or the caches of another.
    code = f"import sys; sys.path.insert(0, 'benchmarks'); import measure, speed_{section}; speed_{section}.main()"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    table = format_table(json.loads(line) for line in process.stdout.splitlines() if line.startswith('{"job"'))
    print(table)
    pattern = rf"(?<=### {SECTION_HEADINGS[section]}\n\n)(\|.*\n)*"
    PAGE_PATH.write_text(re.sub(pattern, lambda _, table=table: table + "\n", PAGE_PATH.read_text(), count=1))
