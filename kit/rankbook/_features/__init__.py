"""A folder for each feature. In it, only `on_rank` imports torch.

The features listed here take part in every cell. The others run only when `Lab` or a command
calls them.
"""

from rankbook._features.audit import Audit
from rankbook._features.memory import Memory
from rankbook._features.report import Reports
from rankbook._features.show import Show
from rankbook._features.timeline import Timeline
from rankbook._features.traffic import Traffic
from rankbook._features.warnings import divergence, hazard, leak, nonfinite

# In the order of their figures and their findings.
FEATURES = (
    Show(),
    Memory(),
    Timeline(),
    Traffic(),
    hazard.Hazard(),
    nonfinite.Nonfinite(),
    divergence.Divergence(),
    leak.Leak(),
    Reports(),
    Audit(),
)
