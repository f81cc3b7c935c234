tonic_test(hub SOURCES hub_test.cpp USES hub)
