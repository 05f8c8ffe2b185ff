"""What `edit` and `prose` ask. A full answer is longer than the workload's limit, so no timed token is filler."""

_INVENTORY = '''\
class Inventory:
    """The goods in a shop, and how many of each are left."""

    def __init__(self, low_stock=5):
        self.low_stock = low_stock
        self.counts = {}
        self.prices = {}

    def receive(self, name, count, price):
        """Put a delivery on the shelves."""
        if count <= 0:
            raise ValueError("a delivery must hold at least one item")
        self.counts[name] = self.counts.get(name, 0) + count
        self.prices[name] = price

    def sell(self, name, count):
        """Take items off the shelves, and return what they cost."""
        if self.counts.get(name, 0) < count:
            raise ValueError(f"there is not enough {name} in stock")
        self.counts[name] -= count
        return count * self.prices[name]

    def to_reorder(self):
        """The names of the goods that are running out."""
        return sorted(name for name, count in self.counts.items() if count < self.low_stock)

    def total_value(self):
        """What everything on the shelves would sell for."""
        return sum(count * self.prices[name] for name, count in self.counts.items())

    def report(self):
        """One line for each kind of item."""
        lines = []
        for name in sorted(self.counts):
            lines.append(f"{name}: {self.counts[name]} at {self.prices[name]:.2f}")
        return lines
'''

_WEATHER = '''\
import csv


def read_temperatures(path, delimiter=","):
    """Return the readings of each station in a file."""
    stations = {}
    with open(path, newline="") as file:
        for row in csv.DictReader(file, delimiter=delimiter):
            if not row["temperature"]:
                continue
            readings = stations.setdefault(row["station"], [])
            readings.append(float(row["temperature"]))
    return stations


def summarize(readings):
    """Return the lowest, the mean and the highest reading."""
    if not readings:
        raise ValueError("there are no readings to summarize")
    mean = sum(readings) / len(readings)
    return min(readings), mean, max(readings)


def count_frosts(readings):
    """Return how many readings were below freezing."""
    return len([reading for reading in readings if reading < 0])


def print_report(path):
    """Print one line for each station."""
    stations = read_temperatures(path)
    for station in sorted(stations):
        lowest, mean, highest = summarize(stations[station])
        frosts = count_frosts(stations[station])
        print(f"{station}: from {lowest} to {highest}, mean {mean:.1f}, {frosts} frosts")


if __name__ == "__main__":
    print_report("weather.csv")
'''

_LIBRARY = '''\
from datetime import date, timedelta


class Library:
    """Keeps track of who has borrowed which book."""

    def __init__(self, loan_days=14, daily_fine=0.25):
        self.loan_days = loan_days
        self.daily_fine = daily_fine
        self.loans = {}

    def lend(self, title, reader):
        """Record a loan, and return the day on which it ends."""
        if title in self.loans:
            raise ValueError(f"{title} is already on loan")
        due = date.today() + timedelta(days=self.loan_days)
        self.loans[title] = (reader, due)
        return due

    def take_back(self, title):
        """End a loan, and return the fine that is owed."""
        reader, due = self.loans.pop(title)
        days_late = max(0, (date.today() - due).days)
        return days_late * self.daily_fine

    def borrowed_by(self, name):
        """The titles that one reader has at home."""
        return sorted(title for title, (reader, due) in self.loans.items() if reader == name)

    def overdue(self):
        """The titles that should have come back by now."""
        today = date.today()
        return sorted(title for title, (reader, due) in self.loans.items() if due < today)
'''


def _edit(change: str, code: str) -> str:
    request = f"{change} Keep the rest as it is, and give the whole code back."
    return f"Here is some Python code.\n\n```python\n{code}```\n\n{request}"


EDITS = (
    _edit("Rename the method `receive` to `restock`.", _INVENTORY),
    _edit("Rename the function `summarize` to `describe`.", _WEATHER),
    _edit("Change the default of `loan_days` from 14 to 21.", _LIBRARY),
)

ESSAYS = (
    "Write a long essay on how the railways changed everyday life in small towns.",
    "Write a long story about a lighthouse keeper who finds a stranger on the beach after a storm.",
    "Explain at length, in several paragraphs, why forests matter to the people who live far away from them.",
)
