"""Minimal ICC version 2 profiles."""

import struct
from itertools import product

D50 = 0.9642, 1.0, 0.8249
# The XYZ of red, green and blue, adapted to D50.
DISPLAY_P3 = (0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)
ADOBE_RGB = (0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)


def create_rgb_profile(colorants, gamma=2.2):
    """Return the bytes of a display profile with `gamma`, and the XYZ of red, green and blue in `colorants`."""
    tags = {}
    for channel, xyz in zip((b"r", b"g", b"b"), colorants, strict=True):
        tags[channel + b"XYZ"] = b"XYZ \0\0\0\0" + pack_fixed_point(xyz)
        tags[channel + b"TRC"] = pack_gamma(gamma)
    return pack_profile(b"mntr", b"RGB ", b"XYZ ", tags)


def create_gray_profile(gamma):
    """Return the bytes of a grayscale display profile with `gamma`."""
    return pack_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": pack_gamma(gamma)})


def create_cmyk_profile():
    """Return a profile whose colors differ greatly from those of the usual formula, RGB = 1 - CMY."""
    ramp = bytes(range(256))
    lab_grid = b"".join(
        bytes([255 - 50 * (c + m + k) - 20 * y, 128 - 20 * c + 30 * m, 128 - 20 * c + 40 * y])
        for c, m, y, k in product((0, 1), repeat=4)
    )
    header = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + pack_fixed_point([1, 0, 0, 0, 1, 0, 0, 0, 1])
    return pack_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": header + ramp * 4 + lab_grid + ramp * 3})


def pack_fixed_point(values):
    """Return `values` as big-endian signed 16.16 fixed-point numbers."""
    return struct.pack(f">{len(values)}i", *(round(value * 65536) for value in values))


def pack_gamma(gamma):
    """Return the payload of a `curv` tag for a power function with the exponent `gamma`."""
    return struct.pack(">4s4xIH2x", b"curv", 1, round(gamma * 256))


def pack_profile(device_class, color_space, connection_space, tags):
    """Return a profile's bytes: its header, its tag table, and the payloads in `tags` with a D50 white point."""
    tags = tags | {b"wtpt": b"XYZ \0\0\0\0" + pack_fixed_point(D50)}
    offset = 132 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    for signature, payload in tags.items():
        table += struct.pack(">4sII", signature, offset, len(payload))
        offset += len(payload)
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", offset, 0x02100000, device_class, color_space, connection_space, b"acsp"
    )
    return (header + pack_fixed_point(D50)).ljust(128, b"\0") + table + b"".join(tags.values())
