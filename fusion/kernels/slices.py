"""Some of the images of a batch, on which a launch can run without the others."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from fusion.kernels.tensor import VECTOR_BYTES, Storage, Tensor, Tensors


class IndivisibleError(Exception):
    """A launch cannot be cut where the slice begins and ends."""


@dataclass(frozen=True)
class Slice:
    images: range
    batch: int
    homes: Mapping[Storage, Storage] = field(default_factory=dict)
    """Memory of its own, in the place of its share of a whole batch's."""

    def share(self, length: int) -> range:
        """Of anything that holds the whole batch, one image after another."""
        each, rest = divmod(length, self.batch)
        if rest:
            raise IndivisibleError
        return range(self.images.start * each, self.images.stop * each)

    def of(self, tensor: Tensor) -> Tensor:
        """Its share of the first axis, aligned as the whole is."""
        if not tensor.rank:
            raise IndivisibleError
        rows, size = self.share(tensor.shape[0]), tensor.dtype.itemsize
        part = tensor.narrow(0, rows.start, len(rows))
        if (part.offset - tensor.offset) * size % VECTOR_BYTES:
            raise IndivisibleError
        if home := self.homes.get(tensor.storage):
            return replace(
                part, storage=home, offset=part.offset - self.share(part.storage.nbytes)[0] // size
            )
        return part

    def of_operands(self, operands: Tensors, per_image: Collection[str]) -> Tensors:
        return {role: self.of(each) if role in per_image else each for role, each in operands.items()}
