package example;

import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.cloud.gateway.filter.factory.RequestRateLimiterGatewayFilterFactory;
import org.springframework.cloud.gateway.filter.ratelimit.KeyResolver;
import org.springframework.cloud.gateway.route.RouteLocator;
import org.springframework.cloud.gateway.route.builder.RouteLocatorBuilder;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Primary;
import reactor.core.publisher.Mono;

/** A gateway as a user has it, with no mention of rategate. Its routes are in application.yaml. */
@SpringBootApplication(proxyBeanMethods = false)
public class Gateway {
  static void main(String[] args) {
    SpringApplication.run(Gateway.class, args);
  }

  @Bean
  @Primary
  KeyResolver byUser() {
    return exchange -> Mono.justOrEmpty(exchange.getRequest().getHeaders().getFirst("x-user-id"));
  }

  @Bean
  KeyResolver byUri() {
    return exchange -> Mono.just(exchange.getRequest().getURI().getPath());
  }

  @Bean
  KeyResolver byAddress() {
    return exchange ->
        Mono.just(exchange.getRequest().getRemoteAddress().getAddress().getHostAddress());
  }

  /** A filter with an empty route id, whose calls rategate refuses. */
  @Bean
  RouteLocator nameless(RouteLocatorBuilder builder, RequestRateLimiterGatewayFilterFactory limit) {
    var filter = limit.apply(config -> config.setRouteId(""));
    return builder
        .routes()
        .route(route -> route.path("/nameless").filters(all -> all.filter(filter)).uri("no://op"))
        .build();
  }
}
