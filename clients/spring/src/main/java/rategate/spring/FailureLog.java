package rategate.spring;

import io.grpc.Status;
import java.time.Duration;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import org.springframework.core.NestedExceptionUtils;

/** Warns of failed calls every ten seconds at most, so that an outage does not flood the log. */
final class FailureLog {
  private static final Log LOG = LogFactory.getLog(RategateRateLimiter.class);
  private static final long QUIET_NANOS = Duration.ofSeconds(10).toNanos();

  private final String message;
  private final AtomicLong failures = new AtomicLong();
  private final AtomicLong quietUntil = new AtomicLong(System.nanoTime());

  FailureLog(String message) {
    this.message = message;
  }

  void add(Throwable error) {
    long count = failures.incrementAndGet();
    long now = System.nanoTime();
    long until = quietUntil.get();
    if (now - until >= 0 && quietUntil.compareAndSet(until, now + QUIET_NANOS)) {
      var code = Status.fromThrowable(error).getCode();
      var cause = NestedExceptionUtils.getMostSpecificCause(error);
      LOG.warn("%s (%d so far). %s: %s".formatted(message, count, code, cause));
    }
  }
}
