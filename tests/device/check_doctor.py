"""The doctor's cases, with the stand-in as their default device: one for each code, and all with THOROUGH=1."""

import re
from dataclasses import replace

import pytest
import torch
from device.stand_in import DEVICE
from doctor import test_cases as cases
from doctor.conftest import folder  # noqa: F401
from ecosystem.modes import THOROUGH

pytestmark = cases.pytestmark

# Scripts that choose their own device, or need what the stand-in lacks.
FOR_THE_CPU = re.compile(r"autocast|sparse=|lightning|accelerate|torch\.compile|pack_(padded_)?sequence|FloatTensor")
SHARING_MEMORY = "a NumPy observation that is updated in place"  # a device has a copy, so this is no fault there


def for_a_device(case):
    """With NumPy's arrays going to and from the device, as a user would write it."""

    def edited(line):
        return line.replace(".numpy()", ".cpu().numpy()").replace("torch.from_numpy(", "torch.as_tensor(")

    return replace(case, files={name: [*map(edited, lines)] for name, lines in case.files.items()})


CASES = [for_a_device(case) for case in cases.CASES if not FOR_THE_CPU.search(str(case.files))]
CASES = [case for case in CASES if case.title != SHARING_MEMORY and case.code != "python-loop"]  # for the CPU
FAULTY, CORRECT = [case for case in CASES if case.code], [case for case in CASES if not case.code]
if not THOROUGH:
    FAULTY, CORRECT = list({case.code: case for case in reversed(FAULTY)}.values()), CORRECT[::10]


@pytest.fixture(autouse=True)
def on_the_device():
    with torch.device(DEVICE):
        yield


@pytest.mark.parametrize("case", FAULTY, ids=cases.title)
def test_a_fault_gives_one_finding_at_its_line(case, folder):  # noqa: F811
    cases.test_a_fault_gives_one_finding_at_its_line(case, folder)


@pytest.mark.parametrize("case", CORRECT, ids=cases.title)
def test_a_correct_script_is_clean(case, folder):  # noqa: F811
    report, succeeded = cases.examine([str(case.write(folder, faulty=False)[0])], None)
    assert succeeded and report.faults == [] and report.ok, str(report)
