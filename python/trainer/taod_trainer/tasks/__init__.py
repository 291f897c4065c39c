from ..model import AnyTask
from .classification import Classification
from .detection import Detection
from .segmentation import Segmentation

TASKS: dict[str, AnyTask] = {task.name: task for task in (Classification(), Detection(), Segmentation())}
