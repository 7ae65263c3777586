"""Takes the engine's settings as JSON, then `--model` if the user named one."""

import os
import sys

import msgspec

from headrace.bridge.settings import EngineSettings
from headrace.engine.doctor.examination import Examination

if __name__ == "__main__":
    examination = Examination(msgspec.json.decode(sys.argv[1], type=EngineSettings))
    examination.run(has_model="--model" in sys.argv[2:])
    count = examination.num_problems
    print(f"\n{count or 'No'} problem{'' if count == 1 else 's'} found.", flush=True)
    os._exit(min(count, 1))  # a broken device can hang the interpreter's clean-up
