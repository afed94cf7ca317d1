"""What the benchmarks ask. Figures compare across versions only while these stay as they are."""

from pathlib import Path

_SUBJECTS = (
    *("Glaciers", "Honey bees", "Steam engines", "Forests", "Printing presses", "Volcanoes"),
    *("Bridges", "Vaccines", "Lighthouses", "Chess clubs", "Storms", "Violins", "Satellites"),
    *("Bakeries", "Roads", "Libraries", "Wolves", "Windmills", "Harbours", "Orchards", "Clocks"),
    *("Railways", "Markets", "Rivers", "Castles", "Bicycles", "Schools", "Owls", "Canals"),
    *("Theatres", "Mines", "Gardens", "Elections", "Earthquakes", "Museums", "Horses", "Dams"),
    *("Newspapers", "Festivals", "Hospitals", "Caves", "Banks", "Ferries", "Mushrooms", "Maps"),
    *("Airports", "Folk songs", "Dairy farms", "Telescopes", "Wetlands", "Coins", "Tunnels"),
    *("Weddings", "Factories", "Butterflies", "Universities", "Fishing boats", "Taxes"),
    *("Postal services", "Power stations", "Temples", "Football teams", "Wells", "Languages"),
)
_PLACES = (
    *("Norway", "Peru", "Japan", "Kenya", "Canada", "Italy", "India", "Chile", "Egypt", "Spain"),
    *("Nepal", "Brazil", "Iceland", "Ghana", "France", "Mexico", "Poland", "Vietnam", "Greece"),
    *("Morocco", "Ireland", "Turkey", "China", "Sweden", "Bolivia", "Portugal", "Ethiopia"),
    *("Austria", "Thailand", "Cuba", "Finland", "Iran", "Scotland", "Argentina", "Korea"),
    *("Hungary", "Nigeria", "Denmark", "Indonesia", "Wales", "Colombia", "Romania", "Tanzania"),
    *("Belgium", "Mongolia", "Australia", "Ukraine", "Ecuador", "Germany", "Pakistan", "Alaska"),
    *("Croatia", "Uganda", "Malaysia", "Switzerland", "Texas", "Armenia", "Senegal", "Estonia"),
    *("Jordan", "Sicily", "Panama", "England", "Taiwan"),
)
_TASKS = (
    "are the subject of this short lesson for children. To begin with,",
    "have a long history, and the part of it that most people get wrong is",
    "were on the agenda when the committee met on Tuesday. The minutes record that",
    "raise three questions that every new student asks. The first is",
    "appear in the opening chapter of the novel, where the narrator says",
    "are compared with those of other countries in the following report, which finds",
    "may look very different fifty years from now, and the main reason is",
    "came up at dinner, and my grandmother, who knows a good deal about them, explained that",
)
MAX_REQUESTS = len(_SUBJECTS) * len(_PLACES)

CHATS = (
    "Why do we have seasons? Explain it for a twelve-year-old.",
    "Write a short, polite email asking my landlord to repair the heating.",
    "I have rice, eggs, onions and frozen peas. What can I cook tonight, and how?",
    "What is the difference between a process and a thread?",
    "Give me some advice on preparing for my first job interview.",
    "Tell me a story about a fox who is afraid of the dark.",
)

_EDIT = "{}\n\n```python\n{}```\n\nReply with the whole code after the change."
EDITS = (
    _EDIT.format(
        "Rename the variable `total` to `amount` in this function.",
        '''\
def invoice_total(items, tax_rate, discount=0.0):
    """Add up an invoice, and round it to whole cents."""
    total = 0.0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"bad quantity for {item.name}")
        total += item.price * item.quantity
    if discount:
        total -= total * discount
    shipping = 0.0 if total > 50 else 4.95
    return round(total * (1 + tax_rate) + shipping, 2)
''',
    ),
    _EDIT.format(
        "Change the default capacity of this class from 128 to 256.",
        """\
class RecentCache:
    def __init__(self, capacity=128):
        self.capacity = capacity
        self.entries = OrderedDict()

    def get(self, key):
        if key not in self.entries:
            return None
        self.entries.move_to_end(key)
        return self.entries[key]

    def put(self, key, value):
        self.entries[key] = value
        if len(self.entries) > self.capacity:
            self.entries.popitem(last=False)
""",
    ),
    _EDIT.format(
        "Make this function skip lines that start with a semicolon instead of a hash.",
        """\
def read_settings(path):
    settings = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            name, equals, value = line.partition("=")
            if not equals:
                raise ValueError(f"line {number} has no equals sign")
            settings[name.strip().lower()] = value.strip()
    return settings
""",
    ),
)


def short(count: int) -> list[str]:
    """Prompts of about 20 tokens. No two open alike, so that the prefix cache saves nothing."""
    if count > MAX_REQUESTS:
        raise ValueError(f"there are {MAX_REQUESTS} different prompts, not {count}")
    prompts = []
    for number in range(count):
        turn, subject = divmod(number, len(_SUBJECTS))
        place = _PLACES[(turn + 5 * subject) % len(_PLACES)]
        task = _TASKS[(turn + subject) % len(_TASKS)]
        prompts.append(f"{_SUBJECTS[subject]} in {place} {task}")
    return prompts


def long() -> str:
    """Text that does not repeat itself: 2,000 tokens for SmolLM2."""
    return (Path(__file__).parent / "texts" / "long.txt").read_text(encoding="utf-8").rstrip()
