"""Integers of 4 or 8 bits in int32 words. Field i of a word is its i-th group of bits from the bottom."""

import torch

WORD_BITS = 32
WORDS = (torch.int32,)


def fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields of the words, each in a uint8, in their order along the last dimension."""
    return _bytes(words) if bits == 8 else nibbles(_bytes(words))


def nibbles(data: torch.Tensor) -> torch.Tensor:
    """The halves of bytes, the low one first."""
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def interleaved_fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The same in AWQ's order: the low half of a word has the even values, and the high half the odd ones."""
    return torch.unflatten(fields(words, bits), -1, (-1, 2, WORD_BITS // bits // 2)).mT.flatten(-3)


def zero_points(unsigned: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned values as the format holds its zero points: int4's are unsigned, and int8's signed."""
    return unsigned if bits == 4 else (unsigned ^ 0x80).view(torch.int8)


def codes(unsigned: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned values [..., N, K] as the data of int4 or int8."""
    return unsigned[..., 0::2] | unsigned[..., 1::2] << 4 if bits == 4 else zero_points(unsigned, bits)


def codes_of_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Words that are packed along K, as the data of int4 or int8. Four-bit fields are already in place."""
    return zero_points(_bytes(words), bits)


def zero_points_of_signed(signed: torch.Tensor, bits: int) -> torch.Tensor:
    """Signed values, each in an int8, as the format holds its zero points."""
    return (signed + 8).view(torch.uint8) if bits == 4 else signed


def codes_of_signed(signed: torch.Tensor, bits: int) -> torch.Tensor:
    """Signed values [..., N, K], each in an int8, as the data of int4 or int8."""
    return codes(zero_points_of_signed(signed, bits), bits) if bits == 4 else signed


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])
