#!/usr/bin/env bash
# NVIDIA's real TAO 6.26.3 image classifier, `classification_pyt`, unmodified, on the CPU.
#
#   nvidia-trainer.sh up DIR    prints the export that puts it on PATH
#
# Nothing is left running, so `down` does nothing. Needs micromamba, on x86-64 Linux.
set -euo pipefail
[[ $# == 2 && $1 =~ ^(up|down)$ ]] || { echo "usage: $0 up|down DIR" >&2; exit 2; }
[[ $1 == up ]] || exit 0

# shellcheck source=tests/real/tools.sh
source "$(dirname "$0")/../tools.sh"
DIR=$(realpath -m "$2")

# PyPI's Linux torch would bring CUDA with it.
CONDA=(python=3.12.15 pip=26.2.1 pytorch-cpu=2.13.0 torchvision=0.28.0 numpy=2.5.4 pillow=12.3.0)
# What the classifier imports, installed without dependencies: nvidia-tao-pytorch declares none,
# and nvidia-tao-core declares those of a whole web service.
PYPI=(
  nvidia-tao-pytorch==6.26.3 nvidia-tao-core==6.26.3
  absl-py==2.5.1 annotated-doc==0.0.7 annotated-types==0.8.0 antlr4-python3-runtime==4.9.3 anyio==4.9.0
  attrs==26.1.0 blinker==1.9.0 certifi==2026.10.19.post1 cffi==2.1.1 charset-normalizer==3.5.3 click==8.5.1
  cloudpickle==3.0.0 colorama==0.4.6 contextlib2==21.6.0 contourpy==1.4.0 cryptography==51.0.1 cycler==0.12.1
  docker==7.2.0 durationpy==0.12 einops==0.8.2 exceptiongroup==1.3.2 fastapi==0.163.2 flask==3.1.3
  fonttools==4.69.1 ftfy==6.3.1 fvcore==0.1.5.post20221221 google-auth==2.63.7 h11==0.16.0 h2==4.4.1
  hpack==4.2.0 httpcore==1.0.9 httpx==0.27.2 huggingface-hub==0.36.2 hydra-core==1.3.2 hyperframe==6.2.1
  idna==3.22 itsdangerous==2.2.0 joblib==1.6.0 kiwisolver==1.5.1 kubernetes==37.0.3 ledoc-ui==0.1.0
  leptonai==0.26.9 lightning-utilities==0.15.3 loguru==0.8.0 markdown-it-py==4.4.0 matplotlib==3.11.2
  mdurl==0.1.2 memoizer==0.0.1 ml-dtypes==0.7.0 narwhals==2.31.0 ngcsdk==4.37.0 nvidia-ml-py==13.620.70
  oauthlib==4.0.1 omegaconf==2.3.1 onnx-graphsurgeon==0.6.1 onnx-ir==1.2.0 onnx==1.24.0 onnxscript==0.7.2
  open-clip-torch==2.30.0 opencv-python-headless==5.1.0.95 opentelemetry-api==1.46.2 orjson==3.13.0
  pandas==3.1.2 platformdirs==4.16.0 prometheus-client==0.27.0 prometheus-fastapi-instrumentator==7.0.0
  protobuf==7.37.1 psutil==7.2.2 pycryptodome==4.8.0 pydantic-core==2.50.5 pydantic==2.14.4 pygments==2.21.1
  pymongo==4.20.3 pynvml==13.0.1 pyparsing==3.3.4 python-dateutil==4.0.0 python-multipart==0.0.37
  pytorch-lightning==2.5.0.post0 pyyaml==6.0.5 regex==2026.12.23 requests-oauthlib==2.0.0 requests==2.34.2
  rich==15.0.0 ruamel.yaml==0.19.1 safetensors==0.8.0 scikit-learn==1.10.0 scipy==1.18.1 setuptools==79.0.1
  six==1.17.0 sniffio==1.3.1 starlette==0.52.1 tabulate==0.10.0 tensorboard==2.22.0 termcolor==3.4.0
  threadpoolctl==3.8.0 timm==1.0.14 tokenizers==0.22.2 toml==0.10.2 torchmetrics==1.6.1 tqdm==4.70.2
  transformers==4.57.6 typing-inspection==0.4.5 urllib3==2.8.1 uvicorn==0.58.0 wandb==0.32.0 wcwidth==0.9.6
  websocket-client==1.9.2 werkzeug==3.1.9 xxhash==4.1.0
)

# install_trainer FOLDER PIN...: the pins are arguments only so that a change of one installs again.
install_trainer() {
  install_with_micromamba "$1/conda" "${CONDA[@]}" &&
    "$1/conda/bin/python" -I -m pip install -q --no-deps --root-user-action ignore --no-warn-script-location "${PYPI[@]}"
}

TOOLS=$(install_once nvidia-trainer install_trainer "${CONDA[@]}" "${PYPI[@]}")
mkdir -p "$DIR"/{bin,shims} && cd "$DIR"

cat >shims/sitecustomize.py <<'PY'
import sys
from importlib.machinery import ModuleSpec


# Shim 1: `eff`, NVIDIA's library for encrypted models, is imported but not published.
# Its names can be imported; using one fails, except for three that are only declarations.
class EffStandIn:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "eff":
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = placeholder


def placeholder(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def init(self, *args, **kwargs):
        if name not in ("Expression", "BinaryContentCallback", "StringContentCallback"):
            raise RuntimeError(f"eff.{name}: this rig has no encrypted models")

    return type(name, (), {"__init__": init})


sys.meta_path.append(EffStandIn())

# Shim 2: each action runs in a child process, which asks Lightning for GPUs. Give it one CPU device.
if "/classification_pyt/scripts/" in sys.argv[0]:
    from pytorch_lightning import Trainer

    def init_on_cpu(self, *args, _init=Trainer.__init__, **kwargs):
        _init(self, *args, **kwargs | dict(accelerator="cpu", devices=1, sync_batchnorm=False))

    Trainer.__init__ = init_on_cpu
PY

# The settings are in the command itself, so they hold when a scheduler clears the environment.
cat >bin/classification_pyt <<SH
#!/bin/bash
export TELEMETRY_OPT_OUT=yes WANDB_MODE=disabled WANDB_ERROR_REPORTING=false HF_HUB_DISABLE_TELEMETRY=1
export PATH=${TOOLS@Q}/conda/bin:\$PATH PYTHONPATH=${DIR@Q}/shims PYTHONNOUSERSITE=1
export OMP_NUM_THREADS=\${OMP_NUM_THREADS:-1}
exec ${TOOLS@Q}/conda/bin/classification_pyt "\$@"
SH
chmod +x bin/classification_pyt

# shellcheck disable=SC2016 # The caller expands it.
printf 'export PATH=%q:"$PATH"\n' "$DIR/bin"
