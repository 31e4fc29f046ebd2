"""Read a server's Prometheus metrics."""

from prometheus_client.parser import text_string_to_metric_families

from siamfast_testing.network import fetch_text


class MetricsSnapshot:
    """The samples of one scrape."""

    def __init__(self, text: str = "") -> None:
        families = text_string_to_metric_families(text)
        self._samples = [sample for family in families for sample in family.samples]

    def get_total(self, name: str, **labels: str) -> float:
        """Return the sum of the samples named `name` that have all of `labels`."""
        return sum(
            sample.value
            for sample in self._samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def compute_mean_since(
        self, earlier: "MetricsSnapshot", histogram_name: str, **labels: str
    ) -> float:
        """Return the mean of a histogram's observations after `earlier`, or 0 if it has none."""
        total, count = (
            self.get_total(name, **labels) - earlier.get_total(name, **labels)
            for name in (f"{histogram_name}_sum", f"{histogram_name}_count")
        )
        return total / max(count, 1)


def scrape_metrics(metrics_address: str) -> MetricsSnapshot:
    return MetricsSnapshot(fetch_text(f"http://{metrics_address}/metrics"))


def scrape_metric(metrics_address: str, name: str, **labels: str) -> float:
    return scrape_metrics(metrics_address).get_total(name, **labels)
