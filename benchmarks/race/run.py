"""Trains a reference peer to its early stop, then times the other libraries to its best validation recall."""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from course import LEARNING_CURVE_PATH, STOPPING_RULES_PATH

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
sys.path.append(str(SCRIPT_DIRECTORY.parent / "speed"))
import peers  # noqa: E402

# The model and the peers of each dataset. The first peer is the reference.
RACES = {"ml-100k": ("kgat", ["recbole"]), "beauty": ("sasrec", ["rectools", "recbole"])}


@dataclass(frozen=True)
class Race:
    """Trains each library's `model_name` on the prepared data in `working_directory`."""

    working_directory: Path
    model_name: str
    patience: int
    """The number of epochs without improvement before an early stop."""

    def run_script(self, python: object, script: str, *arguments: object) -> None:
        command = list(map(str, [python, SCRIPT_DIRECTORY / script, *arguments]))
        subprocess.run(command, cwd=self.working_directory, env=peers.build_environment(peers.CORE_COUNT), check=True)

    def train_library(self, library: str, max_seconds: float, target_recall: float) -> dict:
        """Train `library` until a stopping rule applies. Print a summary, and return the best epoch's record."""
        stopping_rules = {"seconds": max_seconds, "goal": target_recall, "patience": self.patience}
        (self.working_directory / STOPPING_RULES_PATH).write_text(json.dumps(stopping_rules))
        if library == "whynext":
            self.run_script(sys.executable, "whynext_side.py", self.model_name)
        else:
            self.run_script(peers.install(library), f"{self.model_name}_{library}.py")
        curve_text = (self.working_directory / LEARNING_CURVE_PATH).read_text()
        epochs = [json.loads(line) for line in curve_text.splitlines()]
        best_epoch = max(epochs, key=lambda epoch: epoch["recall"])
        last_epoch = epochs[-1]
        print(
            f"{library}: recall {best_epoch['recall']:.4f} after {best_epoch['seconds']:.1f} s, "
            f"in epoch {epochs.index(best_epoch) + 1} of {len(epochs)}; "
            f"it {last_epoch['end'] or 'stopped early'} after {last_epoch['seconds']:.1f} s.",
            flush=True,
        )
        return best_epoch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder with a folder for each data set")
    parser.add_argument("name", choices=RACES)
    parser.add_argument("--minutes", type=float, default=90, help="the most that a peer may train (default: 90)")
    parser.add_argument("--patience", type=int, default=10, help="epochs without a gain (default: 10, as in RecBole)")
    options = parser.parse_args()
    model_name, peer_names = RACES[options.name]
    with tempfile.TemporaryDirectory() as working_directory:
        race = Race(Path(working_directory), model_name, options.patience)
        race.run_script(sys.executable, "prepare.py", options.data.resolve() / options.name)
        reference_epoch = race.train_library(peer_names[0], 60 * options.minutes, math.inf)
        max_seconds = reference_epoch["seconds"]
        target_recall = reference_epoch["recall"]
        peer_epochs = [reference_epoch]
        peer_epochs += [race.train_library(peer, max_seconds, target_recall) for peer in peer_names[1:]]
        whynext_epoch = race.train_library("whynext", max_seconds, target_recall)
    if whynext_epoch["recall"] >= target_recall:
        fastest_peer_seconds = min(epoch["seconds"] for epoch in peer_epochs if epoch["recall"] >= target_recall)
        print(f"{fastest_peer_seconds / whynext_epoch['seconds']:.0f} times as fast.")
    else:
        print("Not reached.")


if __name__ == "__main__":
    main()
