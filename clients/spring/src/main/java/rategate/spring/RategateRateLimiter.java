package rategate.spring;

import io.grpc.Status;
import java.time.Duration;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import org.springframework.cloud.gateway.filter.ratelimit.RateLimiter;
import org.springframework.cloud.gateway.support.AbstractStatefulConfigurable;
import org.springframework.http.HttpStatus;
import org.springframework.web.server.ResponseStatusException;
import rategate.spring.RategateProperties.OnFailure;
import rategate.v1.Rategate.GetUsageRequest;
import rategate.v1.Rategate.GetUsageResponse;
import rategate.v1.Rategate.Reason;
import rategate.v1.Rategate.SettleRequest;
import rategate.v1.Rategate.SettleResponse;
import rategate.v1.Rategate.ShouldRateLimitRequest;
import rategate.v1.Rategate.ShouldRateLimitResponse;
import reactor.core.publisher.Mono;
import reactor.util.context.ContextView;
import reactor.util.retry.Retry;

/** Asks rategate about each request. The limits are rategate's, so a route has no arguments. */
public final class RategateRateLimiter extends AbstractStatefulConfigurable<Object>
    implements RateLimiter<Object> {
  /**
   * With huge keys a client could make calls late, or have rategate close the connection, and so be
   * let through as if rategate were away.
   */
  private static final int LONGEST_KEY = 16_384;

  private static final Duration WARM_UP_TIMEOUT = Duration.ofSeconds(3);

  /** For about 15 seconds. Settling twice does no harm. */
  private static final Retry SETTLE_AGAIN =
      Retry.backoff(6, Duration.ofMillis(250)).onRetryExhaustedThrow((_, last) -> last.failure());

  private final RategateProperties properties;
  private final Duration timeout;
  private final Connection connection;
  private final FailureLog unanswered;
  private final FailureLog unsettled;

  RategateRateLimiter(RategateProperties properties, Connection connection) {
    super(Object.class);
    this.properties = properties;
    this.timeout = properties.timeout();
    this.connection = connection;
    var away = "No answer from rategate at " + properties.address();
    var fate = properties.onFailure() == OnFailure.ALLOW ? "pass unlimited" : "get 503";
    unanswered = new FailureLog(away + ", so requests " + fate);
    unsettled = new FailureLog(away + ", so slots stay taken until they expire");
  }

  @Override
  public Mono<Response> isAllowed(String routeId, String key) {
    if (key.length() > LONGEST_KEY) {
      var reason = "the rate-limit key is over " + LONGEST_KEY + " characters";
      return Mono.error(new ResponseStatusException(HttpStatus.BAD_REQUEST, reason));
    }
    var request =
        ShouldRateLimitRequest.newBuilder()
            .setDomain(properties.domain())
            .setRoute(routeId)
            .setKey(key)
            .build();
    return Mono.deferContextual(
        context -> {
          var call = ask(request);
          // This is outside the Mono, so that it still happens if the client leaves first.
          call.thenAccept(answer -> settleWhenEnded(context, request, answer.getHold()));
          return Mono.fromFuture(
              call.handle((answer, error) -> error == null ? response(answer) : failure(error)),
              /* suppressCancel= */ true);
        });
  }

  /**
   * Connects and loads gRPC's classes, which could take the first requests past their deadline. It
   * charges nothing, and a failure is only logged.
   */
  void warmUp() {
    var request = GetUsageRequest.newBuilder().setRoute("warm-up").setKey("warm-up").build();
    connection
        .<GetUsageResponse>call(WARM_UP_TIMEOUT, (stub, reply) -> stub.getUsage(request, reply))
        .handle((_, error) -> Optional.ofNullable(error))
        .join()
        .ifPresent(unanswered::add);
  }

  private CompletableFuture<ShouldRateLimitResponse> ask(ShouldRateLimitRequest request) {
    return connection.call(timeout, (stub, reply) -> stub.shouldRateLimit(request, reply));
  }

  private void settleWhenEnded(ContextView context, ShouldRateLimitRequest held, String hold) {
    if (hold.isEmpty()) {
      return;
    }
    var request =
        SettleRequest.newBuilder()
            .setDomain(held.getDomain())
            .setRoute(held.getRoute())
            .setKey(held.getKey())
            .setHold(hold)
            .build();
    Mono<SettleResponse> settle =
        Mono.fromFuture(
            () -> connection.call(timeout, (stub, reply) -> stub.settle(request, reply)));
    ResponseEndFilter.whenEnded(
        context, () -> settle.retryWhen(SETTLE_AGAIN).subscribe(null, unsettled::add));
  }

  private static Response response(ShouldRateLimitResponse answer) {
    if (!answer.getAllowed() && answer.getReason() == Reason.REASON_EMPTY_KEY) {
      throw new ResponseStatusException(HttpStatus.FORBIDDEN, "the rate-limit key is empty");
    }
    return new Response(answer.getAllowed(), answer.getHeadersMap());
  }

  /** A call that rategate refuses for what is in it never lets its request through. */
  private Response failure(Throwable error) {
    return switch (Status.fromThrowable(error).getCode()) {
      case INVALID_ARGUMENT, OUT_OF_RANGE ->
          throw new ResponseStatusException(
              HttpStatus.INTERNAL_SERVER_ERROR, "rategate refused the call", error);
      case RESOURCE_EXHAUSTED ->
          throw new ResponseStatusException(
              HttpStatus.SERVICE_UNAVAILABLE, "rategate has no room for the call", error);
      default -> away(error);
    };
  }

  private Response away(Throwable error) {
    unanswered.add(error);
    if (properties.onFailure() == OnFailure.DENY) {
      throw new ResponseStatusException(HttpStatus.SERVICE_UNAVAILABLE, "rategate is away", error);
    }
    return new Response(true, Map.of());
  }
}
