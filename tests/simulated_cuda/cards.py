"""The cards that the simulated device can be. `dataclasses.replace` makes others."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

GIB = 2**30
VARIABLE = "SIMULATED_CUDA"


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    total_memory: int
    processors: int
    shared_memory: int  # bytes that one program may use
    count: int = 1  # of such cards in the machine
    compiles: bool = False  # Triton's compiler is really run, so shared memory is real, at seconds a kernel

    def environment(self):
        """The variables that make a Python process start on this card."""
        paths = [str(Path(__file__).with_name("inherited")), os.environ.get("PYTHONPATH")]
        return {
            VARIABLE: json.dumps(asdict(self)),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "TRITON_INTERPRET": "1",
        }

    @classmethod
    def inherited(cls):
        fields = json.loads(os.environ[VARIABLE])
        return cls(**fields | {"capability": tuple(fields["capability"])})


H100 = Card("Simulated H100", (9, 0), 79 * GIB, 132, 232_448)
A100 = Card("Simulated A100", (8, 0), 39 * GIB, 108, 166_912)
L4 = Card("Simulated L4", (8, 9), 22 * GIB, 58, 101_376)
T4 = Card("Simulated T4", (7, 5), 15 * GIB, 40, 65_536)
CARDS = {"H100": H100, "A100": A100, "L4": L4, "T4": T4}
