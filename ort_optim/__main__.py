"""`python -m ort_optim`, the same as `ort-optim`."""

from ort_optim.cli import main

raise SystemExit(main())
