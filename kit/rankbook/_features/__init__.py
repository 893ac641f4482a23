"""A module or folder for each feature. None imports another, and only `on_rank` imports torch.

The features listed here take part in every cell. The others run only when `Lab` or a command
calls them.
"""

from rankbook._features.audit import Audit
from rankbook._features.memory import Leak, Memory
from rankbook._features.show import Show
from rankbook._features.timeline import Timeline
from rankbook._features.traffic import Traffic
from rankbook._features.warnings import divergence, hazard, nonfinite

# In the order of their figures and their findings.
FEATURES = (
    Show(),
    Memory(),
    Timeline(),
    Traffic(),
    hazard.Hazard(),
    nonfinite.Nonfinite(),
    divergence.Divergence(),
    Leak(),
    Audit(),
)
