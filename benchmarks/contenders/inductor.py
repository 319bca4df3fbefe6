"""torch.compile in its default mode, on the network and the loss, with the fused AdamW."""

import os
from pathlib import Path

import torch
from workloads import Case

from contenders import eager


def load(case: Case):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(case.cache, "inductor"))
    return eager.load(case, torch.compile)
