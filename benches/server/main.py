"""Runs the measurements and prints them as a table. Started by `benches/run`."""

import argparse
import sys

import data
import jobs
import labels
import lists

MEASUREMENTS = [jobs.api, jobs.dispatch, jobs.scale, lists.lists]
MEASUREMENTS += [data.upload, data.download, data.log_latency, data.followers, data.memory, labels.labels]


def main() -> None:
    by_name = {measurement.__name__: measurement for measurement in MEASUREMENTS}
    parser = argparse.ArgumentParser(prog="benches/run")
    parser.add_argument("--databases", default="sqlite,postgres")
    parser.add_argument("--only", default=",".join(by_name), help="default: %(default)s")
    arguments = parser.parse_args()
    rows = ["| Work | Database | taod | Peer | Result | Target | Met |", "|---|---|---|---|---|---|---|"]
    for name in arguments.only.split(","):
        for database in arguments.databases.split(","):
            for figure in by_name[name](database):
                rows.append(figure.row(database))
                print(rows[-1], file=sys.stderr)
    print("", *rows, sep="\n")


if __name__ == "__main__":
    main()
