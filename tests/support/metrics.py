"""Reading /metrics with Prometheus's own parser."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.families = list(text_string_to_metric_families(response.text))
        self.samples = [sample for family in self.families for sample in family.samples]
        series = [(sample.name, *sorted(sample.labels.items())) for sample in self.samples]
        assert len(set(series)) == len(series)

    def __call__(self, name, **labels):
        """The sum over the series with these labels."""
        return sum(s.value for s in self.samples if s.name == f"headrace_{name}" and labels.items() <= s.labels.items())

    def labels(self, name, label):
        return {sample.labels[label] for sample in self.samples if sample.name == f"headrace_{name}"}

    def outcomes(self):
        names = self.labels("requests_total", "outcome")
        return {name: count for name in names if (count := self("requests_total", outcome=name))}
