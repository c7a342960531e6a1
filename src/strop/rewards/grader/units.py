"""The unit after a value, or the currency before it.

A unit on one side is ignored, so nothing that changes or doubts the value may pass for one.
"""

import re
from collections import Counter

from strop.rewards.grader.latex import TEXT

Unit = frozenset[tuple[str, int]]
"""Names with their powers: km/h is {("km", 1), ("h", -1)}. It is empty where there is no unit."""

_SPELLINGS = """
    mm millimeter millimetre | cm centimeter centimetre | dm decimeter | m meter metre | km kilometer kilometre
    in inch inches | ft foot feet | yd yard | mi mile | acre | ha hectare | unit
    mg milligram | g gram | kg kilogram kilo | lb pound £ | oz ounce | ton | tonne
    ml milliliter millilitre | L l liter litre | gal gallon | qt quart | pint | cup | tsp teaspoon | tbsp tablespoon
    ms millisecond | s sec second | min minute | h hr hour | day | wk week | month | yr year
    ° deg degree | rad radian | C celsius | F fahrenheit | K kelvin | % percent pct
    $ dollar usd | ¢ cent | € euro eur | ¥ yen yuan | ₹ rupee
    N newton | J joule | kj kilojoule | W watt | kw kilowatt | kwh | V volt | A amp ampere | ohm | hz hertz
    pa pascal | kpa | atm | mol mole | cal calorie | kcal | mph | kph | rpm | kb | mb | gb
"""
_NAMES = {word: group.split()[0] for group in re.split(r"[|\n]", _SPELLINGS) for word in group.split()}
_ABBREVIATIONS = {"mph": "mi / h", "kph": "km / h", "per cent": "%"}
_POWERS = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_IRREGULAR_PLURALS = "people children men women fish sheep deer mice geese bacteria teeth dice cattle pence".split()
_FILLERS = "of old left long tall wide high each total a an more fewer".split()
_NOT_UNITS = """
    or and nor but if unless not no never either otherwise else maybe perhaps possibly probably likely guess
    about around approx approximately roughly nearly almost least most less greater than over under above
    below up to at is was as this has does yes wrong false incorrect plus minus negative give take
    zero one two three four five six seven eight nine ten eleven twelve twenty thirty forty fifty sixty seventy
    eighty ninety hundred thousand million billion trillion dozen gross lakh crore mil mln bil bln grand
    half halve third quarter fourth fifth sixth seventh eighth ninth tenth hundredth thousandth millionth
    pi root sqrt factorial power doubled tripled divided squared cubed repeating recurring mod modulo base cos abs
""".split()

_CURRENCY = re.compile(r"([-+]?) ?([$€£¥₹]) ?(.+)")
_WORD = r"[a-zA-Z]+|[°%$€£¢]"
_POWER = r"\^ ?(?:-?\d|\{ ?-?\d ?\})"
_UNIT = re.compile(rf"(?:{TEXT}?(?:{_WORD})\.?|{_POWER}|[ /*])++")
_START = re.compile(rf"[°%$€£¢{TEXT}]|(?<=[\d }})])[a-zA-Z]")
_MAX_CHARACTERS = 60


def split_unit(text: str, expected: Unit = frozenset()) -> tuple[str, Unit]:
    """The value and its unit. A lone italic letter is a variable, unless it is the `expected` unit."""
    text = re.sub(rf"\\frac ?\{{ ?({TEXT}\w+) ?\}} ?\{{ ?({TEXT}[\w ^]+)\}}$", r" \1/\2", text)
    currency = ""
    if price := _CURRENCY.fullmatch(text):
        currency, text = price[2], price[1] + price[3]
    for start in _START.finditer(text, max(1, len(text) - _MAX_CHARACTERS)):
        value, tail = text[: start.start()], text[start.start() :]
        if not _UNIT.fullmatch(tail) or value.endswith(TEXT):
            continue
        if tail.startswith("°") and re.search("sin|cos|tan|cot|sec|csc", value):
            break  # the degrees belong to the function's argument
        unit = _read(tail, singular=value.strip() == "1")
        if currency and ("K", 1) in unit:
            break  # thousands, not kelvin
        if unit and (unit == expected or _is_plainly_text(value, tail)):
            return value.strip(), unit | _read(currency)
        if len(tail) > 1 and tail[1].isalpha():
            break  # the later words of "5 or more apples" are no unit either
    return text, _read(currency)


def _is_plainly_text(value: str, tail: str) -> bool:
    if not tail[0].isascii() or not tail[0].isalpha():
        return True
    word = re.split("[^a-zA-Z]", tail)[0]
    if value.endswith(" "):
        return len(word) > 3 or (len(word) > 1 and word.lower() in {*_NAMES, *_POWERS, "per", "hrs", "lbs"})
    return word in ("cm", "km", "kg", "ft", "mm", "ml", "mph") or (len(word) > 3 and word.removesuffix("s") in _NAMES)


def _read(words: str, singular: bool = False) -> Unit:
    """The unit that these words name, which is empty if they name none."""
    words = words.replace(TEXT, "")
    for short, long in _ABBREVIATIONS.items():
        words = re.sub(rf"\b{short}\b", long, words)
    powers: Counter[str] = Counter()
    sign, power, name, countable = 1, 1, "", singular
    for word in re.findall(rf"{_WORD}|{_POWER}|/", words):
        word = word if len(word) == 1 else word.lower()  # M is not m
        stem = word.removesuffix("s") if len(word) > 2 else word
        if word in ("/", "per"):
            sign = -1
        elif word in _POWERS:
            power = _POWERS[word]
        elif word.startswith("^") or (word in ("squared", "cubed") and name in _NAMES):
            if name not in _NAMES:
                return frozenset()
            powers[name] += sign * (({"squared": 2, "cubed": 3}.get(word) or int(word.strip("^{ }"))) - 1)
        elif word in _FILLERS:
            continue
        elif known := _NAMES.get(word) or _NAMES.get(stem):
            name, countable = known, True
            powers[name] += sign * power
            power = 1
        elif len(word) < 3 or word in _NOT_UNITS or stem in _NOT_UNITS or word.endswith("teen"):
            return frozenset()
        else:
            name, countable = stem, countable or stem != word or word in _IRREGULAR_PLURALS
            powers[name] += sign
    if "C" in powers or "F" in powers:
        del powers["°"]
    return frozenset(powers.items()) if countable else frozenset()
