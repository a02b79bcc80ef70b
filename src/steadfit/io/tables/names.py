"""Column names: finding the one that is meant, and the unit that is written in it."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

_WITH_UNIT = re.compile(
    r"(?P<name>.*?\S)(?P<gap>\s*)(?:\[(?P<square>.+)\]|\((?P<round>(?:[^()]|\([^()]*\))+)\))"
)
_FUNCTION = re.compile(r"(?i)(log|log10|lg|ln|exp|sqrt|sin|cos|tan|abs)$")
_POSITION = re.compile(r"(?i)col([1-9]\d*)")
_REMARK = re.compile(
    r"(?i)[-+±]?\d*[\s_-]*(sig|σ)\w*|\d+\s*%|^[-+±]$|\brel\S*(?=\s*%)"
    r"|(?<![a-z])(stat|sys|tot|rms|std|err|obs|up|low|plus|minus)[a-z]*\.?"
)
# A band or an aperture, as in S(1.4GHz). CDS's "0.1nm" and "10-6m" are units.
_BAND = re.compile(
    r"(?!0\.1\s*nm|10-\d\D)[\d.]+(-[\d.]+)?\s*([kMGT]?(Hz|eV)|[nuµμmc]?m|microns?|AA?|Å|arcsec)"
)
# Only fluxes: the K of "mag_K" is a band.
_JANSKY_SUFFIX = re.compile(r"(?i)_(?P<prefix>[munµ]?)jy$")
LONGEST_NAME = 200


def loose(name: str) -> str:
    """A name without the differences that people do not see: case, spaces and underscores."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def split_name(name: str) -> tuple[str, str]:
    """The name and the unit in "flux (mJy)" or "flux [mJy]". "log(g)" and "e(V)" have none."""
    match = _WITH_UNIT.fullmatch(name) if len(name) <= LONGEST_NAME else None
    if match is None or _FUNCTION.search(match["name"]):
        return name, ""
    if match["round"] and not match["gap"] and len(match["round"]) == 1:
        return name, ""
    return match["name"], (match["square"] or match["round"]).strip()


def matches(wanted: str, names: Sequence[str]) -> list[int]:
    """The columns that `wanted` could mean, by the strictest comparison that finds any."""
    wanted = wanted.strip()
    forms: tuple[Callable[[str], str], ...] = (str, loose)
    for form in forms:
        target = form(wanted)
        bare = (split_name(name)[0] for name in names)
        barer = (split_name(split_name(name)[0])[0] for name in names)
        for candidates in (names, bare, barer):
            if found := [at for at, name in enumerate(candidates) if form(name) == target]:
                return found
    return []


def position(wanted: str) -> int | None:
    """The index that "col1", "col2", ... stands for."""
    match = _POSITION.fullmatch(wanted.strip())
    return int(match[1]) - 1 if match else None


def parse_unit(text: str, style: str = "generic") -> Any:
    """An astropy unit. One that astropy does not know is kept, and matches only itself."""
    if not text.strip(" -"):
        return None
    from astropy import units

    return units.Unit(text.strip(), format=style, parse_strict="silent")


def _is_unknown(unit: Any) -> bool:
    return type(unit).__name__ == "UnrecognizedUnit"


def unbracketed(text: str) -> str:
    return re.sub(r"^\[(.*)\]$|^\((.*)\)$", r"\1\2", text)


def are_units(cells: Sequence[str]) -> bool:
    """Whether most of the cells that say anything are in brackets, or are units that are known."""
    said = [cell for cell in cells if cell.strip(" -=")]
    known = sum(unbracketed(cell) != cell or not _is_unknown(parse_unit(cell)) for cell in said)
    return 2 * known > len(said)


def unit_in_name(name: str) -> Any:
    """The unit in a column's name, unless the brackets hold a band or a remark: "e (1 sigma)"."""
    rest, text = split_name(name)
    if not text and (suffix := _JANSKY_SUFFIX.search(name)):
        # In capitals, milli could be mega. That stays an unknown unit, which scales to no other.
        text = suffix["prefix"] + ("JY" if suffix["prefix"].isupper() else "Jy")
    unit = None if _BAND.fullmatch(text) else stated_unit(text)
    return unit_in_name(rest) if unit is None and rest != name else unit


def band_as_unit(name: str, beside: Any) -> Any:
    """What looks like a band, if it is a size of the unit `beside` it: 0.001 arcsec, by arcsec."""
    text = split_name(name)[1]
    band = parse_unit(text) if beside is not None and _BAND.fullmatch(text) else None
    return band if band is not None and band.is_equivalent(beside) else None


def stated_unit(text: str) -> Any:
    """The unit in what a header says of a column. A number or a mere remark is none."""
    if not re.search(r"[^\d\s.]", text):
        return None
    if not _is_unknown(unit := parse_unit(text)):
        return unit
    pieces = (
        _REMARK.sub(" ", piece).strip().removeprefix("in ") for piece in re.split("[,;]", text)
    )
    # Most single letters are units, but here they are more likely to be bands.
    units = [parse_unit(piece) for piece in pieces if re.search(r"[^\W\d]\S|%|^[KmsA]$", piece)]
    if len(known := [each for each in units if not _is_unknown(each)]) == 1:
        return known[0]
    return None if _REMARK.search(text) and not known else unit
