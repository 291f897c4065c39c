"""The client of taod, a self-hosted training job server.

from taod import Client

taod = Client()
job = taod.submit(command=["python", "train.py"], files=["train.py"], gpus=1)
for line in job.logs(follow=True):
    print(line)
job.download("out/")
"""

from ._client import Client
from ._errors import ApiError, JobFailed, TaodError, Unreachable
from ._job import Job
from ._records import Dataset, Model
from ._training import Run

__all__ = ["ApiError", "Client", "Dataset", "Job", "JobFailed", "Model", "Run", "TaodError", "Unreachable"]
