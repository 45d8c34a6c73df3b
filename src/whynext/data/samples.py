"""Generates small synthetic datasets for the demo. Every product, company and sale is fictional."""

import datetime
import random

import polars as pl

# The product titles of each stage of a project. A session visits consecutive stages in order.
_PROJECT_STAGES = {
    "Home office": [
        "Standing desk, Ergonomic office chair, Desk lamp, Filing cabinet",
        "Computer monitor, Wireless keyboard, Wireless mouse, Laptop stand",
        "Webcam, Noise-cancelling headset, USB microphone, Ring light",
    ],
    "Baby": [
        "Wooden baby cot, Fitted cot sheets, Video baby monitor, Nursery night light",
        "Newborn nappies, Unscented baby wipes, Nappy rash cream, Padded changing mat",
        "Baby high chair, Silicone weaning spoons, Wipe-clean baby bibs, Baby food blender",
    ],
    "Baking": [
        "Mixing bowl set, Digital kitchen scales, Hand mixer, Round cake tins",
        "Piping bags and nozzles, Ready-to-roll fondant, Food colouring set, Cake turntable",
        "Birthday candles, Paper party plates, Party balloons, Glass cake stand",
    ],
    "Decorating": [
        "Wall crack filler, Sanding block, Wallpaper scraper, Cotton dust sheet",
        "White matt wall paint, Paint roller and tray, Masking tape, Angled paint brush",
        "Oak picture frame, Picture hanging hooks, Floating wall shelf, Round wall mirror",
    ],
    "Coffee": [
        "Espresso machine, Burr coffee grinder, Espresso tamper, Whole roasted coffee beans",
        "Milk frothing jug, Latte glasses, Vanilla coffee syrup, Cocoa dusting shaker",
        "Coffee machine descaler, Group head cleaning brush, Backflush cleaning tablets, Water filter cartridge",
    ],
    "Running": [
        "Road running shoes, Cushioned running socks, Lightweight running shorts, Breathable running top",
        "GPS running watch, Hydration vest, Energy gels, Race number belt",
        "Foam muscle roller, Reusable ice pack, Blister plasters, Muscle soak bath salts",
    ],
}

# Company name suffix -> (industry, items sold).
_SUPPLIER_TYPES = {
    "Glass": ("Glass making", "double glazing, toughened glass, mirror panels, skylights"),
    "Joinery": ("Wood products", "door frames, staircases, oak worktops, skirting boards"),
    "Mills": ("Grain milling", "bread flour, rye flour, yeast, malt"),
    "Dairy": ("Dairy products", "butter, cream, cheddar, yoghurt"),
    "Linen": ("Textiles", "towels, bedsheets, tablecloths, aprons"),
    "Hygiene": ("Cleaning products", "disinfectant, detergent, gloves, soap"),
    "Motor Parts": ("Vehicle parts", "brake pads, tyres, batteries, wiper blades"),
    "Packaging": ("Paper products", "cartons, labels, paper bags, pallet wrap"),
}
# Company name suffix -> (industry, supplier types that it buys from).
_BUYER_TYPES = {
    "Builders": ("Construction", ["Glass", "Joinery"]),
    "Bakery": ("Bakeries", ["Mills", "Dairy", "Packaging"]),
    "Hotel": ("Hotels", ["Linen", "Hygiene", "Dairy"]),
    "Clinic": ("Health care", ["Hygiene", "Linen"]),
    "Couriers": ("Transport", ["Motor Parts", "Packaging"]),
}
_COMPANY_NAME_PREFIXES = (
    "Alder Birch Cedar Dune Elm Fern Granite Harbour Iris Juniper Kestrel Larch Meadow Nettle Orchard Pebble "
    "Quarry River Summit Thistle Upland Valley Willow Yarrow"
)
_REGIONS = ["North", "South", "West"]

_STAGE_COUNT = 3
_STAGES_PER_SESSION = (1, 2)  # Inclusive bounds.
_ITEMS_PER_STAGE = (2, 3)  # Inclusive bounds.
_SUPPLIERS_PER_TYPE = 9
_PURCHASES_PER_SUPPLIER_TYPE = 3
_SAME_REGION_WEIGHT = 12
_START_DATE = datetime.date(2025, 1, 1)
_DAY_COUNT = 365
_AMOUNT_RANGE = (50, 5000)


def generate_shop(session_count: int = 2000, seed: int = 0) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the events (`session, item`) of `session_count` sessions, and the catalog (`item, title, category`)."""
    rng = random.Random(seed)
    products = [
        (title, project)
        for project, stages in _PROJECT_STAGES.items()
        for stage in stages
        for title in stage.split(", ")
    ]
    item_ids = {title: f"P{number:03}" for number, (title, _) in enumerate(products, 1)}
    events = []
    for session_number in range(1, session_count + 1):
        first_stage = rng.randrange(_STAGE_COUNT)
        stages = rng.choice(list(_PROJECT_STAGES.values()))
        stage_count = rng.randint(*_STAGES_PER_SESSION)
        for stage in stages[first_stage : first_stage + stage_count]:
            titles = rng.sample(stage.split(", "), rng.randint(*_ITEMS_PER_STAGE))
            events += [(f"S{session_number:04}", item_ids[title]) for title in titles]
    catalog = [(item_ids[title], title, project) for title, project in products]
    return (
        pl.DataFrame(events, schema=["session", "item"], orient="row"),
        pl.DataFrame(catalog, schema=["item", "title", "category"], orient="row"),
    )


def generate_invoices(seed: int = 0) -> pl.DataFrame:
    """Return invoice lines sorted by date. Each buyer buys what its industry needs, mostly from its own region."""
    rng = random.Random(seed)
    prefixes = _COMPANY_NAME_PREFIXES.split()
    supplier_prefixes = prefixes[:_SUPPLIERS_PER_TYPE]
    supplier_regions = [_REGIONS[index % len(_REGIONS)] for index in range(_SUPPLIERS_PER_TYPE)]
    rows = []
    for buyer_type, (buyer_industry, supplier_types) in _BUYER_TYPES.items():
        for buyer_prefix in prefixes:
            buyer = f"{buyer_prefix} {buyer_type}"
            region = rng.choice(_REGIONS)
            weights = [_SAME_REGION_WEIGHT if supplier_region == region else 1 for supplier_region in supplier_regions]
            for supplier_type in supplier_types:
                supplier_industry, item_names = _SUPPLIER_TYPES[supplier_type]
                for supplier_prefix in rng.choices(supplier_prefixes, weights, k=_PURCHASES_PER_SUPPLIER_TYPE):
                    supplier = f"{supplier_prefix} {supplier_type}"
                    date = _START_DATE + datetime.timedelta(rng.randrange(_DAY_COUNT))
                    item = rng.choice(item_names.split(", "))
                    amount = rng.randrange(*_AMOUNT_RANGE)
                    rows.append((date, supplier, supplier_industry, buyer, buyer_industry, region, item, amount))
    columns = ["date", "supplier", "supplier_industry", "buyer", "buyer_industry", "region", "item", "amount"]
    return pl.DataFrame(rows, schema=columns, orient="row").sort("date", maintain_order=True)
