"""The words that generated tasks are made of."""

NOUNS = """anchor apple basket bell bicycle blanket bottle bridge bucket candle carpet castle clock cloud coin drum
engine feather fence flag garden glove hammer harbour island jacket kettle kite ladder lamp lemon letter map mirror
needle orchard pencil piano pillow river rocket rope saddle shelf spoon stone ticket tower violin wagon""".split()
ADJECTIVES = """blue bright broken clean cold dusty golden green heavy hidden large little narrow new old plain quiet
red round silver smooth strange tall warm wooden""".split()
VERBS = """bought borrowed built cleaned described drew found hid lost measured mended moved noticed painted
photographed remembered sold wanted""".split()
PEOPLE = """Ada Bruno Carmen Dmitri Esi Farid Greta Hiro Imani Jonas Kavya Lars Mei Nuno Olga Pablo Quinn Rania Sven
Tariq""".split()
