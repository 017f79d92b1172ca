"""Adds up JUnit reports into one closing line: count_tests.py FAILED_STEPS REPORT..."""

import sys
from collections import Counter
from xml.etree import ElementTree


def main() -> None:
    counts = Counter(failed=int(sys.argv[1]))
    for report in sys.argv[2:]:
        for case in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in case}
            bad = tags & {"failure", "error"}
            counts["failed" if bad else "skipped" if "skipped" in tags else "passed"] += 1
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    print(f"{counts['passed']} passed, {counts['failed']} failed{skipped}")


if __name__ == "__main__":
    main()
