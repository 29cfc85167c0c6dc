"""CatBoost keeps only the hashes of labels, and offers no call that hashes one.

The hash is the low half of CityHash64 in its first version (Pike and Alakuijala, 2011).
"""

from functools import lru_cache

_MASK = 2**64 - 1
_K0, _K1 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273
_K2, _K3 = 0x9AE16A3B2F90404F, 0xC949D7C7509E6557
_PAIR, _COUNTER = 0x9DDFEA08EB382D69, 0x4906BA494954CB65


@lru_cache(maxsize=4096)
def label_key(label: str) -> int:
    return counter_key(_city_hash(label.encode()))


def counter_key(label_hash: int) -> int:
    """The key under which a counter's table files a label, from the label's signed 32-bit hash."""
    signed = (label_hash + 2**31) % 2**32 - 2**31
    return _COUNTER * _COUNTER * signed & _MASK


def _city_hash(data: bytes) -> int:
    """Python's integers don't overflow, so a value is cut to 64 bits before it is shifted."""
    if len(data) <= 16:
        return _up_to_16(data)
    if len(data) <= 32:
        return _up_to_32(data)
    return _up_to_64(data) if len(data) <= 64 else _long(data)


def _up_to_16(data: bytes) -> int:
    size = len(data)
    if size > 8:
        last = _word(data, size - 8)
        return _pair(_word(data, 0), _rotate(last + size, size)) ^ last
    if size >= 4:
        return _pair(size + (_word(data[:4], 0) << 3), _word(data[-4:], 0))
    if size:
        return _mix((data[0] + (data[size >> 1] << 8)) * _K2 ^ (size + (data[-1] << 2)) * _K3) * _K2
    return _K2


def _up_to_32(data: bytes) -> int:
    size = len(data)
    a, b = _word(data, 0) * _K1, _word(data, 8)
    c, d = _word(data, size - 8) * _K2, _word(data, size - 16) * _K0
    return _pair(_rotate(a - b, 43) + _rotate(c, 30) + d, a + _rotate(b ^ _K3, 20) - c + size)


def _up_to_64(data: bytes) -> int:
    def half(a: int, z: int, start: int) -> tuple[int, int]:
        b, c = _rotate(a + z, 52), _rotate(a, 37)
        a += _word(data, start)
        c += _rotate(a, 7)
        a += _word(data, start + 8)
        return a + z, b + _rotate(a, 31) + c

    size = len(data)
    v = half(_word(data, 0) + (size + _word(data, size - 16)) * _K0, _word(data, 24), 8)
    w = half(_word(data, 16) + _word(data, size - 32), _word(data, size - 8), size - 24)
    return _mix(_mix((v[0] + w[1]) * _K2 + (w[0] + v[1]) * _K0) * _K0 + v[1]) * _K2


def _long(data: bytes) -> int:
    def block(start: int, a: int, b: int) -> tuple[int, int]:
        last = _word(data, start + 24)
        a += _word(data, start)
        b = _rotate(b + a + last, 21)
        mixed = a + _word(data, start + 8) + _word(data, start + 16)
        return mixed + last, b + _rotate(mixed, 44) + a

    size = len(data)
    x, y, z = _word(data, 0), _word(data, size - 16) ^ _K1, _word(data, size - 56) ^ _K0
    v, w = block(size - 64, size, y), block(size - 32, size * _K1, _K0)
    z += _mix(v[1]) * _K1
    x, y = _rotate(z + x, 39) * _K1, _rotate(y, 33) * _K1
    for start in range(0, size - 64, 64):
        x = _rotate(x + y + v[0] + _word(data, start + 16), 37) * _K1 ^ w[1]
        y = _rotate(y + v[1] + _word(data, start + 48), 42) * _K1 ^ v[0]
        z = _rotate(z ^ w[0], 33)
        v, w = (
            block(start, (v[1] & _MASK) * _K1, x + w[0] & _MASK),
            block(start + 32, z + w[1] & _MASK, y & _MASK),
        )
        x, z = z, x
    return _pair(_pair(v[0], w[0]) + _mix(y) * _K1 + z, _pair(v[1], w[1]) + x)


def _word(data: bytes, start: int) -> int:
    return int.from_bytes(data[start : start + 8], "little")


def _rotate(value: int, shift: int) -> int:
    value &= _MASK
    return (value >> shift | value << 64 - shift) & _MASK


def _mix(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _pair(first: int, second: int) -> int:
    return _mix((second ^ _mix((first ^ second) * _PAIR)) * _PAIR) * _PAIR & _MASK
