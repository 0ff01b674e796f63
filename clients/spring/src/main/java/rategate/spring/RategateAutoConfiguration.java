package rategate.spring;

import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnBooleanProperty;
import org.springframework.boot.context.properties.EnableConfigurationProperties;
import org.springframework.boot.ssl.SslBundles;
import org.springframework.cloud.gateway.config.GatewayAutoConfiguration;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Primary;

/** Makes rategate the limiter of every {@code RequestRateLimiter} filter that names no other. */
// The gateway offers that filter only if it finds a limiter, so this must come first.
@AutoConfiguration(before = GatewayAutoConfiguration.class)
@ConditionalOnBooleanProperty(name = "rategate.enabled", matchIfMissing = true)
@EnableConfigurationProperties(RategateProperties.class)
public final class RategateAutoConfiguration {
  @Bean
  Connection rategateConnection(RategateProperties properties, SslBundles bundles) {
    return new Connection(properties, bundles);
  }

  // With the reactive Redis starter, the gateway makes a RedisRateLimiter too.
  @Bean
  @Primary
  RategateRateLimiter rategateRateLimiter(RategateProperties properties, Connection connection) {
    var limiter = new RategateRateLimiter(properties, connection);
    limiter.warmUp();
    return limiter;
  }

  @Bean
  ResponseEndFilter rategateResponseEndFilter() {
    return new ResponseEndFilter();
  }
}
