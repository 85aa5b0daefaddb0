import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.time.Duration;

class Client {
    public static void main(String[] arguments) throws Exception {
        HttpRequest request = HttpRequest.newBuilder(URI.create("https://web.test/hello")).build();
        HttpClient client = HttpClient.newHttpClient();
        System.out.println("java " + client.send(request, HttpResponse.BodyHandlers.ofString()).body());

        HttpRequest patient = HttpRequest.newBuilder(URI.create("https://web.test/hello"))
            .timeout(Duration.ofSeconds(30))
            .expectContinue(true)
            .POST(HttpRequest.BodyPublishers.ofString("x"))
            .build();
        System.out.println("java continued " + client.send(patient, HttpResponse.BodyHandlers.ofString()).body());

        HttpRequest upload = HttpRequest.newBuilder(URI.create("https://web.test/other"))
            .timeout(Duration.ofSeconds(30))
            .POST(HttpRequest.BodyPublishers.ofByteArray(new byte[2_000_000]))
            .build();
        System.out.println("java refused " + client.send(upload, HttpResponse.BodyHandlers.ofString()).statusCode());
    }
}
