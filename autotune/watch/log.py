"""What the watcher has found and said, in bounded memory. A key says what each entry is about."""

from collections import Counter
from collections.abc import Callable, Hashable

from autotune.core.finding import Finding

Teller = Callable[[Finding | str], object]
_MAX_OF_A_CODE, _MAX_NOTES = 60, 40


class RunLog:
    def __init__(self, tell: Teller) -> None:
        self._tell = tell
        self.findings: dict[Hashable, Finding] = {}
        self.notes: dict[Hashable, str] = {}
        self._counts = Counter[str]()
        self._latest_errors: dict[str, Hashable] = {}  # kept past the limit: one may end the run
        self.has_news = False  # since the record was last saved

    def add(self, finding: Finding, key: Hashable = None) -> Hashable:
        """Tell and keep a finding, unless its key is known. Return the key that it is kept by."""
        key = key or object()
        if key in self.findings:
            return key
        self._counts[finding.code] += 1
        if self._counts[finding.code] > _MAX_OF_A_CODE:
            text = f"There are more than {_MAX_OF_A_CODE} `{finding.code}` findings."
            self.note(text, ("too many", finding.code))
            if finding.severity != "error":
                return key
            self.findings.pop(self._latest_errors.get(finding.code), None)
            self._latest_errors[finding.code] = key
        self.revise(key, finding, tells=True)
        return key

    def add_change(self, finding: Finding) -> None:
        """Tell each in one line, however many there are, and keep the latest."""
        self._counts[finding.code] += 1
        number = self._counts[finding.code]
        self.findings.pop((finding.code, number - _MAX_OF_A_CODE), None)
        self.findings[finding.code, number] = finding
        self._tell(f"{finding.code}: {finding.message}")

    def revise(self, key: Hashable, finding: Finding, tells: bool = False) -> None:
        """Replace a finding. A new forecast alone is no reason to save the record at once."""
        self.has_news |= tells or finding.code != "growth"
        self.findings[key] = finding
        if tells:
            self._tell(finding)

    def note(self, text: str, key: Hashable = None) -> None:
        """Tell and keep a line, unless its key is known. Past the limit, keep only the latest."""
        key = key or object()
        if key in self.notes:
            return
        if len(self.notes) > _MAX_NOTES:
            self.notes.popitem()
        self.notes[key], self.has_news = text, True
        self._tell(text)
