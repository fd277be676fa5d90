from .direct import score as score
from .evaluating import (
    check_inputs as check_inputs,
    evaluate as evaluate,
    lend as lend,
    overlap_warnings as overlap_warnings,
    write_report as write_report,
)
