// A run from start to end: the connections, a thread for each, and the tickets that they share.
#include <sys/prctl.h>
#include <sys/resource.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>

#include "bench/load/scenarios.h"
#include "core/text.h"

namespace sandpool::load {
namespace {

constexpr Millis kSetUpPatience = std::chrono::seconds(10);
constexpr Millis kSetUpPatienceEach{10};
/// What open requests get to finish in, when the run is cut short.
constexpr Millis kLastCall = std::chrono::seconds(2);
constexpr Millis kInterruptPoll{50};
constexpr size_t kLongestExample = 400;

void allow_descriptors(uint64_t connections) {
  const rlim_t needed = connections + 32;
  rlimit limit{};
  check(getrlimit(RLIMIT_NOFILE, &limit), "cannot read the descriptor limit");
  if (limit.rlim_max < needed) {
    throw Failure(Code::bad_request, cat(connections, " connections need ", needed, " descriptors, and the limit is ",
                                         limit.rlim_max, "; lower --connections, or raise ulimit -Hn"));
  }
  limit.rlim_cur = limit.rlim_max;
  check(setrlimit(RLIMIT_NOFILE, &limit), "cannot raise the descriptor limit");
}

void check_template(const Plan& plan, const protocol::Value& stats) {
  std::vector<std::string_view> names;
  for (const protocol::Value& pool : stats["pools"].items()) names.emplace_back(pool["template"].text());
  if (plan.scenario == Scenario::ping || std::ranges::count(names, plan.template_name) > 0) return;
  throw Failure(Code::not_found, cat("the daemon has no template ", quote(plan.template_name), "; ",
                                     suggest(plan.template_name, names)));
}

class Runner {
 public:
  Runner(const Plan& plan, const std::atomic<bool>* interrupted)
      : plan_(plan), interrupted_(interrupted), schedule_(make_schedule(plan)), shared_{plan}, outcome_{plan} {
    if (open_loop() && schedule_.empty())
      throw Failure(Code::bad_request, "no request falls within the duration; raise --rate or --duration");
  }

  Outcome run() {
    connect();
    {
      std::vector<std::jthread> threads;
      try {
        for (Worker& worker : workers_) threads.emplace_back([this, &worker] { work(worker); });
      } catch (const std::exception& exception) {
        cut_short(Ending::interrupted);
        throw Failure(Code::overloaded, cat("cannot start thread ", threads.size() + 1, ": ", exception.what(),
                                            "; lower --connections, or raise ulimit -u"));
      }
      supervise();
    }
    return gather();
  }

 private:
  struct Worker {
    Caller caller;
    std::deque<Sample> samples;  // never moves what it holds, which would show as latency
  };

  bool open_loop() const { return plan_.mode != Mode::closed; }
  bool interrupted() const { return interrupted_ != nullptr && *interrupted_; }
  uint64_t tickets() const { return open_loop() ? schedule_.size() : plan_.count.value_or(kMostRequests); }

  // A connection counts as open once it is answered: the daemon may accept one only to refuse it.
  void connect() {
    allow_descriptors(plan_.connections);
    const TimePoint deadline = Clock::now() + kSetUpPatience + kSetUpPatienceEach * plan_.connections;
    try {
      while (workers_.size() < plan_.connections) {
        if (interrupted()) throw Failure(Code::cancelled, "interrupted before the run began");
        workers_.push_back({Caller(shared_)});
        workers_.back().caller.ask("ping", deadline);
      }
      const protocol::Value stats = workers_.front().caller.ask("stats", deadline);
      check_template(plan_, stats);
      outcome_.isolation = printable(stats["isolation"].text());
      for (const protocol::Value& pool : stats["pools"].items()) {
        if (pool["template"].text() == plan_.template_name) outcome_.isolation = printable(pool["isolation"].text());
      }
    } catch (const Fault& fault) {
      const std::string which = cat("connection ", workers_.size(), " of ", plan_.connections);
      if (fault.code == "no_answer")
        throw Failure(Code::timeout, cat("the daemon does not answer on ", which, "; see its log"));
      throw Failure(code_from_name(fault.code),
                    cat(which, " failed: ", fault.what(), workers_.size() > 1 ? "; lower --connections" : ""));
    }
  }

  void supervise() {
    std::unique_lock lock(mutex_);
    workers_changed_.wait(lock, [&] { return active_ == workers_.size(); });
    // Waking every thread takes a while, which is not the daemon's latency.
    start_ = Clock::now() + Millis(1) + std::chrono::microseconds(50) * workers_.size();
    started_ = true;
    run_changed_.notify_all();
    while (!workers_changed_.wait_for(lock, kInterruptPoll, [&] { return active_ == 0; })) {
      if (stopped_ && Clock::now() >= stopped_at_ + kLastCall) shared_.abandon = true;
      if (!interrupted()) continue;
      lock.unlock();
      cut_short(Ending::interrupted);
      lock.lock();
    }
  }

  void cut_short(Ending why) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return;
    outcome_.ending = why;
    stopped_at_ = Clock::now();
    stopped_ = true;
    run_changed_.notify_all();
  }

  void work(Worker& worker) {
    prctl(PR_SET_TIMERSLACK, 1);  // by default a sleep may overrun by 50 µs, which would count as latency
    std::unique_lock lock(mutex_);
    ++active_;
    workers_changed_.notify_one();
    run_changed_.wait(lock, [&] { return started_ || stopped_; });
    lock.unlock();

    while (worker.caller.connected() && send_next(worker)) {
    }
    if (worker.caller.hung_up_on()) cut_short(Ending::daemon_lost);

    lock.lock();
    --active_;
    workers_changed_.notify_one();
  }

  /// Returns false when there is nothing more to send.
  bool send_next(Worker& worker) {
    const uint64_t ticket = next_ticket_++;
    if (ticket >= tickets()) return false;
    const TimePoint due = open_loop() ? start_ + schedule_[ticket] : start_;
    if (Clock::now() < due) {
      std::unique_lock lock(mutex_);
      run_changed_.wait_until(lock, due, [&] { return stopped_.load(); });
    }
    const TimePoint sent = Clock::now();
    if (stopped_ || sent >= start_ + plan_.duration + (open_loop() ? plan_.grace : Millis(0))) return false;

    const Answer answer = worker.caller.perform(ticket);
    const TimePoint intended = open_loop() ? due : sent;
    worker.samples.push_back({intended - start_, answer.at - intended, answer.at - sent, !answer.fault, answer.warm});
    if (answer.fault) count_error(*answer.fault);
    return true;
  }

  void count_error(const Fault& fault) {
    const std::lock_guard lock(mutex_);
    auto& errors = outcome_.errors;
    const auto known = std::ranges::find(errors, fault.code, &ErrorCount::code);
    if (known == errors.end()) {
      errors.push_back({fault.code, 1, printable(std::string_view(fault.what()).substr(0, kLongestExample))});
    } else {
      ++known->count;
    }
  }

  Outcome gather() {
    auto& samples = outcome_.samples;
    for (Worker& worker : workers_) {
      samples.insert(samples.end(), worker.samples.begin(), worker.samples.end());
      worker.samples.clear();
    }
    std::ranges::sort(samples, {}, &Sample::intended);
    std::ranges::sort(outcome_.errors, std::greater(), &ErrorCount::count);
    if (open_loop()) outcome_.unsent = schedule_.size() - samples.size();

    if (stopped_) {
      outcome_.elapsed = std::max<Nanos>(stopped_at_ - start_, {});
    } else if (samples.size() == plan_.count.value_or(kMostRequests)) {
      outcome_.ending = Ending::count;
    } else if (std::ranges::none_of(workers_, [](const Worker& worker) { return worker.caller.connected(); })) {
      outcome_.ending = Ending::daemon_lost;
    } else {
      outcome_.elapsed = plan_.duration;  // the quiet after the last request is part of the load
    }
    for (const Sample& sample : samples)
      outcome_.elapsed = std::max(outcome_.elapsed, sample.intended + sample.latency);
    return std::move(outcome_);
  }

  const Plan& plan_;
  const std::atomic<bool>* interrupted_;
  const std::vector<Nanos> schedule_;
  Shared shared_;
  std::deque<Worker> workers_;
  std::atomic<uint64_t> next_ticket_{0};

  std::mutex mutex_;  ///< Held to change anything below while the threads run.
  std::condition_variable run_changed_;
  std::condition_variable workers_changed_;
  size_t active_ = 0;
  bool started_ = false;
  std::atomic<bool> stopped_{false};
  TimePoint start_;
  TimePoint stopped_at_;
  Outcome outcome_;
};

Outcome run_sustained(const Plan& plan, const std::atomic<bool>* interrupted) {
  Plan lead_in = plan;
  lead_in.duration = kLeadIn;
  lead_in.count.reset();
  Outcome first = Runner(lead_in, interrupted).run();
  if (first.ending != Ending::duration || !first.errors.empty()) return first;

  Client client(plan.socket);
  client.set_timeout(kSetUpPatience);
  const protocol::Value before = client.call("stats");
  Outcome outcome = Runner(plan, interrupted).run();
  const auto served = std::ranges::count(outcome.samples, true, &Sample::ok);
  // A machine's time counts only once it has ended, which would distort a few.
  constexpr int kFewest = 20;
  if (served < kFewest || outcome.ending == Ending::daemon_lost || before["daemon_cpu_ms"].is_nil()) return outcome;
  const protocol::Value after = client.call("stats");
  const auto each = [&](const char* field) {
    return Nanos(Millis(after[field].number() - std::min(after[field].number(), before[field].number()))) / served;
  };
  outcome.cost = Cost{each("daemon_cpu_ms"), each("machines_cpu_ms")};
  return outcome;
}

}  // namespace

Outcome run_load(const Plan& plan, const std::atomic<bool>* interrupted) {
  if (plan.scenario == Scenario::chaos) throw Failure(Code::bad_request, "chaos needs its own daemon; call chaos::run");
  return plan.scenario == Scenario::sustained ? run_sustained(plan, interrupted) : Runner(plan, interrupted).run();
}

}  // namespace sandpool::load
