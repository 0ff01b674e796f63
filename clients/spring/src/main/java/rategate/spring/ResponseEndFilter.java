package rategate.spring;

import java.util.concurrent.CompletableFuture;
import org.springframework.core.Ordered;
import org.springframework.web.server.ServerWebExchange;
import org.springframework.web.server.WebFilter;
import org.springframework.web.server.WebFilterChain;
import reactor.core.publisher.Mono;
import reactor.util.context.ContextView;

/** Lets a limiter, which is not given the exchange, act when the response ends. */
final class ResponseEndFilter implements WebFilter, Ordered {
  private static final Object ENDED = new Object();

  /**
   * Runs {@code action} when the response has been sent, has failed or has lost its client. If that
   * has happened already, or {@code context} is not a request's, it runs now.
   */
  static void whenEnded(ContextView context, Runnable action) {
    context
        .<CompletableFuture<Void>>getOrEmpty(ENDED)
        .ifPresentOrElse(ended -> ended.thenRun(action), action);
  }

  @Override
  public Mono<Void> filter(ServerWebExchange exchange, WebFilterChain chain) {
    var ended = new CompletableFuture<Void>();
    return chain
        .filter(exchange)
        .doFinally(_ -> ended.complete(null))
        .contextWrite(context -> context.put(ENDED, ended));
  }

  @Override
  public int getOrder() {
    return HIGHEST_PRECEDENCE;
  }
}
