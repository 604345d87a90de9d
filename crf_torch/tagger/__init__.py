"""Tagging text: a template, a dictionary, labels and a CRF, trained, saved and scored as one."""

from crf_torch.tagger.tagger import Tagger as Tagger
