// The SVG of a run: latency over time, and latency by percentile, on one logarithmic scale.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "bench/load/load.h"
#include "core/text.h"

namespace sandpool::load {
namespace {

struct Panel {
  int left;
  int width;
  int x(double share) const { return left + static_cast<int>(std::lround(std::clamp(share, 0.0, 1.0) * width)); }
};

constexpr int kTop = 90;
constexpr int kHeight = 300;
constexpr int kBottom = kTop + kHeight;
constexpr Panel kOverTime{80, 540};
constexpr Panel kByRank{700, 330};
/// Samples in the same square of this many pixels share a mark, which bounds the file.
constexpr int kCell = 3;
constexpr std::string_view kBlue = "#1f6fb2";
constexpr std::string_view kRed = "#d1281f";

std::string escaped(std::string_view text) {
  std::string out;
  for (const char letter : printable(text)) {
    const bool special = std::string_view("<>&\"'").find(letter) != std::string_view::npos;
    out += special ? cat("&#", static_cast<int>(letter), ";") : std::string(1, letter);
  }
  return out;
}

std::string short_number(double number) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.8g", number);
  return text.data();
}

double seconds(Nanos time) { return std::chrono::duration<double>(time).count(); }
/// The power of ten, in nanoseconds. The scale starts at a microsecond.
double magnitude(Nanos time) { return std::log10(std::max(1e3, static_cast<double>(time.count()))); }

class Plot {
 public:
  explicit Plot(const Outcome& outcome) : outcome_(outcome), span_(std::max(seconds(outcome.elapsed), 1e-6)) {
    if (outcome.samples.empty()) return;
    const auto [least, most] = std::ranges::minmax(outcome.samples, {}, &Sample::latency);
    lowest_ = static_cast<int>(magnitude(least.latency));
    highest_ = static_cast<int>(magnitude(most.latency)) + 1;
  }

  std::string draw() {
    svg_ = R"(<svg xmlns="http://www.w3.org/2000/svg" width="1070" height="450" viewBox="0 0 1070 450" )"
           R"(font-family="sans-serif" font-size="12">)"
           "\n<rect width=\"1070\" height=\"450\" fill=\"white\"/>\n";
    std::vector<Nanos> sorted;
    for (const Sample& sample : outcome_.samples) {
      if (sample.ok) sorted.push_back(sample.latency);
    }
    std::ranges::sort(sorted);
    heading(sorted);
    frame(kOverTime, "Latency (log scale) of each request", "intended send time (s)");
    time_axis();
    marks(true, "h0", kBlue, 3);
    marks(false, "m-3-3l6 6m0-6l-6 6", kRed, 1);
    label(kOverTime.x(1) - 70, kTop - 10, "• succeeded", "end", cat(" fill=\"", kBlue, "\""));
    label(kOverTime.x(1), kTop - 10, "× failed", "end", cat(" fill=\"", kRed, "\""));
    frame(kByRank, "Latency (log scale) of successes", "percentile (log scale)");
    curve(sorted);
    return svg_ + "</svg>\n";
  }

 private:
  int y(double power) const {
    return kBottom - static_cast<int>(std::lround((power - lowest_) / (highest_ - lowest_) * kHeight));
  }

  void label(int x, int y, std::string_view text, std::string_view anchor, std::string_view style = {}) {
    svg_ +=
        cat("<text x=\"", x, "\" y=\"", y, "\" text-anchor=\"", anchor, "\"", style, ">", escaped(text), "</text>\n");
  }

  void path(std::string_view steps, std::string_view colour, int width = 1) {
    if (steps.empty()) return;
    svg_ += cat("<path d=\"", steps, R"(" fill="none" stroke-linecap="round" stroke=")", colour, "\" stroke-width=\"",
                width, "\"/>\n");
  }

  void tick(int x, std::string_view text) {
    path(cat("M", x, " ", kTop, "v", kHeight), "#ccc");
    label(x, kBottom + 18, text, "middle");
  }

  void heading(const std::vector<Nanos>& sorted) {
    label(kOverTime.left, 28, describe(outcome_.plan), "start", R"( font-size="16" font-weight="bold")");
    std::string text = cat(sorted.size(), " succeeded, ", outcome_.samples.size() - sorted.size(), " failed, ",
                           outcome_.unsent, " unsent");
    if (!sorted.empty()) {
      text += cat("; p50 ", format_latency(nearest_rank(sorted, 500)), ", p99 ",
                  format_latency(nearest_rank(sorted, 990)), ", max ", format_latency(sorted.back()));
    }
    label(kOverTime.left, 48, cat(text, "; isolation: ", outcome_.isolation), "start");
  }

  void frame(const Panel& panel, std::string_view title, std::string_view x_title) {
    constexpr std::array<std::string_view, 3> kUnits{" µs", " ms", " s"};
    for (int power = lowest_; power <= highest_; ++power) {
      for (int step = 2; step < 10 && power < highest_; ++step)
        path(cat("M", panel.left, " ", y(power + std::log10(step)), "h", panel.width), "#f0f0f0");
      path(cat("M", panel.left, " ", y(power), "h", panel.width), "#ccc");
      const int unit = std::min(power / 3, 3);
      label(panel.left - 8, y(power) + 4, cat(short_number(std::pow(10, power - 3 * unit)), kUnits.at(unit - 1)),
            "end");
    }
    label(panel.left, kTop - 10, title, "start", R"( font-weight="bold")");
    label(panel.x(0.5), kBottom + 40, x_title, "middle");
  }

  void time_axis() {
    double step = std::pow(10, std::floor(std::log10(span_)));
    if (span_ / step < 5) step /= span_ / step < 2 ? 5 : 2;
    for (int i = 0; i * step <= span_; ++i) tick(kOverTime.x(i * step / span_), short_number(i * step));
  }

  void marks(bool ok, std::string_view shape, std::string_view colour, int width) {
    constexpr int kColumns = kOverTime.width / kCell + 1;
    std::vector<bool> taken(kColumns * (kHeight / kCell + 1));
    std::string steps;
    for (const Sample& sample : outcome_.samples) {
      if (sample.ok != ok) continue;
      const int across = kOverTime.x(seconds(sample.intended) / span_);
      const int down = y(magnitude(sample.latency));
      const size_t cell = (down - kTop) / kCell * kColumns + (across - kOverTime.left) / kCell;
      if (!taken.at(cell)) steps += cat("M", across, " ", down, shape);
      taken.at(cell) = true;
    }
    path(steps, colour, width);
  }

  // Each step along the axis leaves a tenth as many requests above it, so that the tail gets room.
  void curve(const std::vector<Nanos>& sorted) {
    const auto count = static_cast<double>(sorted.size());
    const int nines = static_cast<int>(std::ceil(std::log10(std::max(count, 10.0))));
    for (int i = 0; i <= nines; ++i)
      tick(kByRank.x(static_cast<double>(i) / nines), short_number(100 - 100 * std::pow(10, -i)));
    if (nines <= 4) tick(kByRank.x(std::log10(2) / nines), "50");
    std::string steps;
    for (int pixel = 0; pixel <= kByRank.width && !sorted.empty(); ++pixel) {
      const double below = 1 - std::pow(10, -static_cast<double>(nines * pixel) / kByRank.width);
      const auto rank = std::clamp<size_t>(static_cast<size_t>(std::ceil(below * count)), 1, sorted.size());
      steps += cat(pixel == 0 ? "M" : "L", kByRank.left + pixel, " ", y(magnitude(sorted[rank - 1])));
    }
    path(steps, kBlue, 2);
  }

  const Outcome& outcome_;
  double span_;
  int lowest_ = 3;
  int highest_ = 9;
  std::string svg_;
};

}  // namespace

std::string plot_svg(const Outcome& outcome) { return Plot(outcome).draw(); }

}  // namespace sandpool::load
