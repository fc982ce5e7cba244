"""File extensions by kind of content. Importing this module loads no third-party library."""


def _parse_extensions(extension_list: str) -> frozenset[str]:
    """Return the extensions in the space-separated `extension_list`, each with a leading dot."""
    return frozenset(f".{extension}" for extension in extension_list.split())


IMAGE_EXTENSIONS = _parse_extensions(
    "apng avif bmp heic heics heif hif j2k jfif jp2 jpe jpeg jpg mpo pam pgm png pnm ppm tga tif tiff webp"
)
VIDEO_EXTENSIONS = _parse_extensions(
    "360 3g2 3gp 3gpp amv asf avi dav dif divx dv dvr-ms f4v flv gif gxf insv m2p m2t m2ts m4v mj2 mkv mod mov mp4 mpe"
    " mpeg mpg mts mxf nut ogm ogv qt rm rmvb tod tp trp ts vob vro webm wmv wtv"
)
ELEMENTARY_STREAM_EXTENSIONS = _parse_extensions(
    "264 265 266 avc h263 h264 h265 h266 hevc ivf m1v m2v mjpeg mjpg mpv obu vvc y4m"
)
MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS | ELEMENTARY_STREAM_EXTENSIONS
# Common data formats that facetrail does not write.
UNSUPPORTED_DATA_EXTENSIONS = _parse_extensions(
    "arrow avro bz2 db duckdb feather gz h5 hdf hdf5 html mat ndjson npy ods orc parq pickle pkl pq pt pts rds"
    " sqlite tar tsv txt xls xlsx xml xz yaml yml zip zst"
)
