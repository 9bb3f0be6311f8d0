// Four threads look things up in a cache, and fetch what is missing.
#include <map>
#include <mutex>
#include <thread>
#include <unistd.h>

std::mutex cache_lock;
std::map<int, int> cache;

int fetch(int key) { return usleep(2000), key * key; }

[[gnu::noinline]] int look_up(int key) {
  std::lock_guard<std::mutex> guard(cache_lock);
  if (!cache.count(key)) cache[key] = fetch(key);
  return cache[key];
}

int main() {
  std::thread threads[4];
  for (int t = 0; t < 4; t++) threads[t] = std::thread([t] { for (int i = 0; i < 100; i++) look_up(4 * i + t); });
  for (auto &thread : threads) thread.join();
}
