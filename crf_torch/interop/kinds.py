"""Tells what a file is by its first bytes."""

import re

from crf_torch.interop.crfsuite import MAGIC

HEAD_SIZE = 256

_READS = "convert reads CRFsuite's binary models and CRF++'s text models"
_UNPICKLE = (
    "if it holds an sklearn-crfsuite CRF that you trust, load it in Python, run "
    "shutil.copy(crf.modelfile.name, 'model.crfsuite') and convert that file"
)
_SAFETENSORS = rb".{3}\0{5}\{"

# The first bytes, and what to say after the file's name. The first match wins.
_OTHERS = {
    rb"\Z": "is empty; copy it again",
    _SAFETENSORS + rb'"__metadata__":\{"crf_torch":': (
        "is a crf-torch model already; use it as it is"
    ),
    _SAFETENSORS + rb'"__metadata__":\{"crf_torch_checkpoint":': (
        "is a crf-torch checkpoint; finish its training with the same command and --resume"
    ),
    _SAFETENSORS: f"is a safetensors file; {_READS}",
    rb"[\x64-\xc7]\0{7}": (  # a version from 100 to 199, then a type of 0
        "is a binary CRF++ model, and only the text one can be converted; "
        "train again with crf_learn -t, which also writes MODEL.txt"
    ),
    rb"\x80[\x02-\x05]|c(copy_?reg|sklearn\w*)[.\n]|\([dl]p[01]\n": (
        f"is a pickle or joblib file, which is never loaded because it can run code; {_UNPICKLE}"
    ),
    # zlib, bzip2, xz, lzma and lz4, which are joblib's other compressors
    rb"\x78[\x01\x5e\x9c\xda]|BZh[1-9]1AY|\xfd7zXZ|\x5d\0\0|\x04\x22M\x18": (
        f"is compressed, and not by gzip; decompress it, unless it is a joblib file: {_UNPICKLE}"
    ),
    rb"PK\x03\x04": f"is a zip archive or a PyTorch file; {_READS}",
    rb"FILEHEADER = \{": (
        "is the output of crfsuite dump, whose weights are rounded; convert the model itself"
    ),
    rb"#mdl#": f"is a Wapiti model; {_READS}",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the model with git lfs pull",
}


def is_crfsuite(head: bytes) -> bool:
    return bool(head) and MAGIC.startswith(head[: len(MAGIC)])


def is_crfpp_text(head: bytes) -> bool:
    """In any encoding, so that UTF-16 gets advice about that."""
    return head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff").startswith(b"version:")


def refusal(head: bytes, name: str) -> ValueError:
    """For a file that is neither."""
    for start, message in _OTHERS.items():
        if re.match(start, head, re.DOTALL):
            return ValueError(f"{name} {message}")
    return ValueError(
        f"{name} is not a model of CRFsuite or CRF++; give the file that crfsuite learn saved, "
        "or the .txt file of crf_learn -t"
    )
