"""The lazy start: a model is built without memory, and each rank later reads only its share."""

from meshwright.loading.lazy import lazy_init, materialise, release, source_of
from meshwright.loading.pretrained import from_pretrained
from meshwright.loading.sources import Source

__all__ = ["Source", "from_pretrained", "lazy_init", "materialise", "release", "source_of"]
