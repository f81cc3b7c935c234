find_package(Boost 1.81 REQUIRED CONFIG GLOBAL)

tonic_layer(server
  SOURCES access.cpp api.cpp api_error.cpp choice.cpp completion.cpp http.cpp job.cpp parameters.cpp schema.cpp
          stop_filter.cpp
  USES engine text
  PRIVATE Boost::headers)
