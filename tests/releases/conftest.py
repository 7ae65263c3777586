import warnings

from support.release import COMMIT, is_in_history

if not is_in_history():
    warnings.warn(f"git does not have the release {COMMIT}, so only its stored records are tested", stacklevel=1)
    collect_ignore = ["test_side_by_side.py"]
