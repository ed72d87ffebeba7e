"""Checks the native engine on a GPU, and times it against its targets. See docs/gpu.md.

It runs from a bare checkout, with torch, Triton, safetensors, transformers and NumPy.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if __name__ == "__main__":
    sys.path[0] = str(ROOT / "src")
    import mixfleet

    mixfleet.__path__.insert(0, str(ROOT))  # a copied checkout may have lost its symbolic links
    from mixfleet.executor.tools.doctor.__main__ import main

    sys.exit(main())
