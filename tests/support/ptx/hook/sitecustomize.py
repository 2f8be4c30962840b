"""With this folder on PYTHONPATH, the longdraft command and its workers find two executed cards."""

import sys
from pathlib import Path

if {"longdraft", "longdraft.runtime.worker.transport"} & {Path(word).name for word in sys.orig_argv[1:4]}:
    sys.path.append(str(Path(__file__).parents[4]))
    from tests.support.ptx.cards import executed_cards

    _never_left = executed_cards()
    _never_left.__enter__()
