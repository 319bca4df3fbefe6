"""Rewrites the table at the end of operators.md from the registry."""

from collections import defaultdict
from pathlib import Path

from onnx_autodiff.passes.reporting.catalogue import catalogue

PAGE = Path(__file__).with_name("operators.md")
MARK = "<!-- Everything below is generated. -->\n"


def table():
    groups = defaultdict(list)
    for entry in catalogue():
        domain, _, name = entry.name.rpartition("::")
        groups[domain, entry.method, entry.reason or ""].append(name)
    lines, previous = [], None
    for (domain, method, reason), names in sorted(groups.items()):
        if domain != previous:
            lines += ["", f"### {domain or 'The default domain'}", "", "| Method | Operators |", "|---|---|"]
        lines.append(f"| {method}{f': {reason}' if reason else ''} | {', '.join(names)} |")
        previous = domain
    return "\n".join(lines) + "\n"


def current_page():
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + table()


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
